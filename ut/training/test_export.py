"""`named_weights` and `export_model` against stock transformers and PEFT in one process."""

import collections
import functools
import os
import shutil

import huggingface_hub
import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers

import mm_fsdp_ops as mm
from mm_fsdp_ops.core.patching import Editor
from mm_fsdp_ops.ops.verification import assert_close
from mm_fsdp_ops.patches.transformers import pretrained
from mm_fsdp_ops.patches.transformers.adapters import EXACT
from mm_fsdp_ops.training.storage import gathering, lazy
from ut import models, moe
from ut.patches.transformers.test_adapters import INSTALLED, LINEAR, OPTIONS
from ut.ranks import run_ranks
from ut.training.test_loading import DOCS, EXPERTS, assert_equal, assert_same_step, saved, start, stock_from

IDS = DOCS[0][None]
assert_identical = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


def tensors_in(folder):
    files = map(safetensors.torch.load_file, folder.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in file.items()}


def trained(model, config):
    """With adapters that are not zero, and the same in every process."""
    torch.manual_seed(1)
    model = peft.get_peft_model(model, config)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.detach() + 0.05 * torch.randn(weight.shape)
    return model


def _collectives(folder):
    start(**EXPERTS)
    split = {"expert_parallel": models.VERSION >= (5, 0)}
    counts = collections.Counter()

    def counting(stock, layers):
        def counted(*args, **kwargs):
            counts[layers] += 1
            return stock(*args, **kwargs)

        return counted

    for layers in 2, 5:
        model = mm.load_model(
            source := saved(folder / str(layers), "qwen3_moe", num_hidden_layers=layers), check=False, **split
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(lazy, "BLOCK_BYTES", 100)
            for name in "allreduce", "allgather", "_allgather_base", "broadcast", "barrier":
                patch.setattr(dist.ProcessGroup, name, counting(getattr(dist.ProcessGroup, name), layers))
            mm.export_model(model, folder / f"out-{layers}")
    # The experts and the rest are gathered, and the wait for rank 0's disk takes two.
    assert 2 <= (counts[5] - counts[2]) / 3 <= 5, counts

    with pytest.MonkeyPatch.context() as patch, torch.inference_mode():
        patch.setattr(gathering, "BATCH_BYTES", 20_000)  # Less than a layer's stacked experts.
        weights = dict(mm.named_weights(model, dtype=torch.bfloat16))
    assert_identical(weights, tensors_in(source))
    assert all(weight.untyped_storage().nbytes() == weight.nbytes for weight in weights.values())


def test_a_layer_takes_a_few_collectives(tmp_path):
    run_ranks(2, _collectives, tmp_path)


def _merged(folder, family, settings):
    start(**EXPERTS)
    source = saved(folder / "in", family)
    prepare = functools.partial(trained, config=peft.LoraConfig(task_type="CAUSAL_LM", r=2, **settings))
    model = mm.load_model(source, check=False, prepare=prepare, expert_parallel="target_parameters" in settings)
    stock = prepare(stock_from(source))
    mm.fuse_model(model)
    with torch.no_grad():
        model(IDS)  # It leaves weights gathered.
    random_state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):  # As in a rollout.
        weights = dict(mm.named_weights(model))
    mm.export_model(model, folder / "out", merge_adapters=True)
    assert torch.equal(random_state, torch.get_rng_state())
    assert_identical(weights, tensors_in(folder / "out"))
    assert transformers.AutoConfig.from_pretrained(folder / "out").tie_word_embeddings == (
        "lm_head.weight" not in weights
    )
    assert_close(stock_from(folder / "out")(IDS).logits, stock(IDS).logits, 1e-5)

    with model.disable_adapter():
        assert_identical(dict(mm.named_weights(model, dtype=torch.bfloat16)), tensors_in(source))
    own = dict(mm.named_weights(model, merge_adapters=False))
    assert_identical(own, peft.get_peft_model_state_dict(stock))
    assert_equal(model, stock)
    assert_same_step(model, stock)


ON_EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"target_modules": ["q_proj", "lm_head"], "modules_to_save": ["norm"]}),  # Its head is tied.
        pytest.param(
            "qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": ON_EXPERTS}, marks=moe.needs_registry
        ),
        pytest.param(
            "gpt_oss",
            {"target_modules": [], "target_parameters": ON_EXPERTS},
            marks=[moe.needs_registry, pytest.mark.slow],
        ),
        slow("llama", {"target_modules": ["q_proj", "embed_tokens"], "use_dora": True}),
        slow("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True, "use_rslora": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_merged_export_computes_what_the_adapter_does(tmp_path, family, settings):
    run_ranks(2, _merged, tmp_path, family, settings)


def _every_method():
    start()
    configs = {
        method: INSTALLED[method](task_type="CAUSAL_LM", **OPTIONS.get(method, LINEAR))
        for method in sorted(EXACT & INSTALLED.keys() - {"ADAMSS"})  # AdaMSS needs scikit-learn.
    }
    configs["a bias that the model lacks"] = peft.LoraConfig(lora_bias=True, **LINEAR)
    configs["activated LoRA"] = peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5], **LINEAR)
    configs["trainable tokens"] = peft.LoraConfig(trainable_token_indices=IDS[0, :2].tolist(), **LINEAR)
    configs["a prompt"] = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    refused = {}
    for name, config in configs.items():
        model = trained(models.build("llama", "eager"), config).eval()
        expected = None if name == "POLY" else model(IDS).logits  # Poly needs a task for each row.
        mm.parallelize_model(model, check=False)
        try:
            weights = dict(mm.named_weights(model))
        except mm.UnsupportedError as error:
            refused[name] = str(error)
            continue
        plain = models.build("llama", "eager")
        plain.load_state_dict(weights)
        torch.testing.assert_close(plain(IDS).logits, expected, atol=1e-4, rtol=1e-4, msg=name)
    return refused


@pytest.mark.slow
def test_every_method_is_merged_exactly_or_refused():
    refused, _ = run_ranks(2, _every_method)
    assert refused.keys() >= {"a bias that the model lacks", "activated LoRA", "a prompt", "ADAPTION_PROMPT"}
    assert not refused.keys() & {"LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "VERA", "trainable tokens"}


def test_a_merge_that_changes_the_output_is_refused(monkeypatch):
    model = trained(models.build("llama", "eager"), peft.LoraConfig(**LINEAR))
    monkeypatch.setattr(peft.tuners.lora.Linear, "get_delta_weight", lambda *_: 0)
    with pytest.raises(mm.UnsupportedError, match="changes what the layer computes"):
        dict(mm.named_weights(model))


def test_a_default_load_has_the_trained_weights(tmp_path):
    model = models.build("llama", "eager").bfloat16()
    model.model.layers[1].float().mlp.up_proj.weight.data += 1e-5
    mm.export_model(model, tmp_path / "mixed")
    expected = {name: weight.float() for name, weight in model.state_dict().items()}
    assert_identical(stock_from(tmp_path / "mixed", dtype="auto").state_dict(), expected)
    assert {weight.dtype for _, weight in mm.named_weights(model, dtype=torch.bfloat16)} == {torch.bfloat16}

    model = trained(stock_from(tmp_path / "mixed", dtype=torch.bfloat16), peft.LoraConfig(**LINEAR))
    adapter = mm.named_weights(model, dtype=torch.bfloat16, merge_adapters=False)
    assert {weight.dtype for _, weight in adapter} == {torch.bfloat16}
    mm.export_model(model, tmp_path / "merged", merge_adapters=True)
    assert_close(stock_from(tmp_path / "merged", dtype="auto")(IDS).logits, model.float()(IDS).logits, 1e-5)


def _not_finite(folder):
    start()
    model = mm.load_model(saved(folder / "in", "llama"), check=False)
    model.register_buffer("limit", torch.tensor(torch.inf))  # As Gemma 4 has them.
    for value, dtype in (torch.nan, None), (-torch.inf, None), (1e6, torch.float16):
        if dist.get_rank():
            model.model.layers[1].mlp.up_proj.weight.detach().to_local()[-1, -1] = value
        with pytest.raises(mm.InputError, match=r"1\.mlp\.up_proj\.weight is not finite"):
            mm.export_model(model, folder / "out", dtype=dtype)
        dist.barrier()
        assert os.listdir(folder) == ["in"]
    mm.export_model(model, folder / "out", dtype=torch.bfloat16)


def test_weights_that_are_not_finite_are_refused(tmp_path):
    run_ranks(2, _not_finite, tmp_path)


COMPANIONS = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "preprocessor_config.json"
DRAFT = {"mtp.fc.weight": torch.arange(3.0).bfloat16(), "model.layers.2.eh_proj.weight": torch.ones(2, 2)}


class Tokenizer:
    def save_pretrained(self, folder):
        (folder / "tokenizer_config.json").write_text("new")


def _write_source(folder):
    model = models.build("qwen3", "eager")
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}  # With the tied head.
    safetensors.torch.save_file(weights | DRAFT, folder / "model.safetensors", {"format": "pt"})
    for name in *COMPANIONS, "trainer_state.json":
        (folder / name).write_text(name)


def _carried_over(folder):
    start()
    repository = folder / "hub" / "models--someone--tiny"
    source = repository / "snapshots" / ("a" * 40)
    if dist.get_rank() == 0:
        _write_source(source)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(source.name)
    dist.barrier()

    def exported(model, name, **options):
        mm.export_model(model, folder / name, **options)
        found = {path.name: path for path in (folder / name).iterdir()}
        assert "trainer_state.json" not in found
        return [name for name in COMPANIONS if name in found and found[name].read_text() == name]

    model = mm.load_model(source, check=False)
    from_hub = models.model_class("qwen3").from_pretrained(
        "someone/tiny", cache_dir=folder / "hub", local_files_only=True
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(folder / "hub"))
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        for name, each in ("loaded", model), ("from-hub", from_hub):
            assert exported(each, name, dtype=torch.float16) == list(COMPANIONS)
            weights = tensors_in(folder / name)
            assert_identical({name: weights[name] for name in DRAFT}, DRAFT)
            assert "lm_head.weight" not in weights  # The source's would be stale.
    assert exported(model, "own-tokenizer", processor=Tokenizer()) == ["preprocessor_config.json"]

    adapted = trained(models.model_class("qwen3").from_pretrained(source), peft.LoraConfig(**LINEAR))
    adapted.generation_config = transformers.GenerationConfig(eos_token_id=[7, 8])
    for name, merge in ("adapter", False), ("merged", True):
        assert exported(adapted, name, merge_adapters=merge) == list(COMPANIONS)
        assert transformers.GenerationConfig.from_pretrained(folder / name).eos_token_id == [7, 8]
        assert ("mtp.fc.weight" in tensors_in(folder / name)) == merge

    exported(transformers.AutoModel.from_pretrained(source), "backbone")
    stock_from(folder / "backbone")  # It has no unexpected weight.


def test_an_export_keeps_what_its_source_had(tmp_path):
    run_ranks(2, _carried_over, tmp_path)


@pytest.mark.slow
def test_the_text_model_of_a_multimodal_checkpoint_keeps_its_draft_layers(tmp_path):
    models.build("qwen3_5_vl", "eager").save_pretrained(tmp_path / "in")
    draft = {"mtp.fc.weight": torch.ones(2)}
    safetensors.torch.save_file(tensors_in(tmp_path / "in") | draft, tmp_path / "in" / "model.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "in")
    mm.export_model(model, tmp_path / "out")
    assert tensors_in(tmp_path / "out").keys() == dict(mm.named_weights(model)).keys() | draft.keys()
    assert_equal(stock_from(tmp_path / "out"), model)


def test_the_tokenizer_is_that_of_the_revision_that_was_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "cache" / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    for branch, commit in ("main", "a" * 40), ("early", "b" * 40):
        _write_source(repository / "snapshots" / commit)
        (repository / "snapshots" / commit / "tokenizer.json").write_text(branch)
        (repository / "refs" / branch).write_text(commit)
    editor = Editor()
    pretrained.record_folders(editor)
    try:
        options = {"revision": "early", "cache_dir": tmp_path / "cache", "local_files_only": True}
        model = transformers.AutoModelForCausalLM.from_pretrained("someone/tiny", **options)
    finally:
        editor.undo()
    mm.export_model(model, tmp_path / "out")
    assert (tmp_path / "out" / "tokenizer.json").read_text() == "early"


def test_a_model_outlives_its_source(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    _write_source(tmp_path / "in")
    model = models.model_class("qwen3").from_pretrained(tmp_path / "in")
    shutil.rmtree(tmp_path / "in")
    mm.export_model(model, tmp_path / "out")
    assert_equal(stock_from(tmp_path / "out"), model)
