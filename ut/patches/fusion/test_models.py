"""A fused model against its eager self on each document alone."""

import collections
import copy
import gc
import inspect
import io
import pickle
import sys
import weakref
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers

import mm_fsdp_ops as mm
from mm_fsdp_ops import emulator
from mm_fsdp_ops.ops.loss import tiles
from mm_fsdp_ops.patches.fusion import mlps
from mm_fsdp_ops.patches.fusion.swap import is_fused
from mm_fsdp_ops.training.fuse import OPS
from ut import models
from ut.patches.fusion.fused import DOCUMENTS, assert_same, build, rows, step

ALL = set(OPS) - {"experts"}
EXPERTS = {"experts"} if models.VERSION >= (5, 0) else set()
SWAPPED = dict.fromkeys(["llama", "qwen3", "deepseek_v3", "qwen3_5"], ALL)
SWAPPED |= {"gemma2": ALL - {"swiglu"}, "gpt_oss": ALL - {"swiglu"} | EXPERTS, "stablelm": ALL - {"rms_norm"}}
SWAPPED |= {"gpt2": {"loss"}, "bart_decoder": {"loss"}}


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "TILE_LOGITS", 5 * models.VOCAB)


def eager(family):
    return models.reference(build(family, "eager"), DOCUMENTS)


@pytest.mark.parametrize("family", SWAPPED)
def test_loss_and_gradients(family, backend, caplog):
    model, names = build(family), list(models.build(family).state_dict())
    assert rows(mm.fuse_model(model), "swapped") == SWAPPED[family]
    assert_same(step(model, models.padded(DOCUMENTS) if family == "bart_decoder" else None), eager(family))
    assert list(model.state_dict()) == names
    assert "own code" not in caplog.text


@pytest.mark.parametrize("family", models.available("qwen3_vl", "qwen2_5_vl", "qwen3_5_moe_vl"))
def test_vision_models(family, emulated, caplog):
    samples = [models.sample(family, 3, (4, 4), 2), models.sample(family, 2, (2, 4, 2), 5, seed=1)]
    model = build(family)
    assert rows(mm.fuse_model(model), "swapped") == ALL | (EXPERTS if "moe" in family else set())
    with emulator.emulate_torch_ops():
        actual = step(model, mm.pack_samples(samples, model.config))
    assert_same(actual, models.reference(build(family, "eager"), samples))
    assert "own code" not in caplog.text


def calls(run):
    counts = collections.Counter()

    def counting(name, function):
        return lambda *args: counts.update([name]) or function(*args)

    names = "npu_rms_norm", "npu_rotary_mul", "npu_swiglu"
    with mock.patch.multiple(emulator, **{name: counting(name, getattr(emulator, name)) for name in names}):
        run()
    return [counts[name] for name in names]


def without_shared_rotary(model):
    """transformers 5.5 hangs one module on the layers of all models. Pickle refuses it, and no layer calls it there."""
    for layer in list(model.modules()):
        layer._modules.pop("rotary_fn", None)
    return model


def test_ascends_operators_run_for_this_model_alone_and_until_undone(emulated):
    model, other = build("qwen3"), build("qwen3")
    with mm.fuse_model(model):
        assert calls(lambda: step(model)) == [9, 4, 2]
        assert calls(lambda: step(other)) == [0, 0, 0]
        assert rows(mm.fuse_model(model), "swapped") == set()
        assert calls(lambda: step(model)) == [9, 4, 2]
    assert calls(lambda: step(model)) == [0, 0, 0]
    assert not any("forward" in vars(x) for x in without_shared_rotary(model).modules())
    mm.fuse_model(model, ["rope"])
    assert calls(lambda: step(model)) == [0, 4, 0]


def test_logits_are_left_out_only_of_training_with_labels(patched):
    model, ids = build("gemma2"), DOCUMENTS[0][None]
    expected, signature = model(ids, labels=ids), inspect.signature(model.forward)
    generated = model.eval().generate(ids, max_new_tokens=4, do_sample=False)
    mm.fuse_model(model)
    assert inspect.signature(model.forward) == signature
    assert torch.equal(model.generate(ids, max_new_tokens=4, do_sample=False), generated)
    for logits in model(ids, labels=ids).logits, model.train()(ids).logits:
        assert type(logits) is torch.Tensor
        torch.testing.assert_close(logits, expected.logits)
    output = model(ids, labels=ids)
    assert output.logits is None
    torch.testing.assert_close(output[0], expected.loss)
    assert model(ids, labels=ids, return_dict=False)[1] is None


def test_logits_that_a_hook_keeps_are_refused_once_the_weights_may_have_changed(patched):
    mm.fuse_model(model := build("llama"))
    kept = []
    model.lm_head.register_forward_hook(lambda module, inputs, output: kept.append(output.detach()))
    step(model)
    with pytest.raises(mm.UnsupportedError, match="kept past the model's forward"):
        kept[0].sum()


def test_a_head_inside_an_autograd_function_gets_its_gradient(patched):
    class Recomputed(torch.nn.Sequential):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(self[0], x, use_reentrant=True)

    model = build("llama")
    model.lm_head = Recomputed(model.lm_head)
    expected = step(model)
    assert "loss" in rows(mm.fuse_model(model), "swapped")
    assert_same(step(model), expected)


def test_a_copy_has_its_own_weights(patched):
    mm.fuse_model(model := without_shared_rotary(build("llama")))
    torch.save(model, file := io.BytesIO())
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for weight in model.parameters():
        weight.data.zero_()
    for each in copies:
        assert_same(step(each), eager("llama"))
    assert [rows(mm.fuse_model(each), "swapped") for each in copies] == [set(), ALL], "only the deep copy was fused"


def test_a_meta_model_can_be_fused_in_any_mode(patched):
    with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
        assert rows(mm.fuse_model(models.build("qwen3")), "swapped") == ALL


def test_fusing_draws_no_random_numbers(patched):
    model = build("qwen3")
    state = torch.get_rng_state()
    mm.fuse_model(model)
    model(DOCUMENTS[0][None])
    assert torch.equal(state, torch.get_rng_state())


ADAPTERS = {
    "everywhere": {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj", "lm_head"], "lora_dropout": 0.2},
    "dora": {"target_modules": ["up_proj", "lm_head"], "use_dora": True},
    "saved": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "norm"]},
}


@pytest.mark.parametrize("first", ["fuse", "peft"])
@pytest.mark.parametrize("name", ADAPTERS)
def test_lora(name, first):
    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False, **ADAPTERS[name])
        return peft.get_peft_model(model, config).train()

    # DoRA transposes a product of the head's adapter.
    with mm.apply_transformers_attention_patch("npu-emulated", strict=name != "dora"):
        model = build("llama") if first == "fuse" else adapted(build("llama"))
        assert rows(mm.fuse_model(model), "swapped") == ALL
        assert_same(step(adapted(model) if first == "fuse" else model), step(adapted(build("llama"))))


@pytest.mark.parametrize("family", models.available("llama", "gemma2", "qwen3_5"))
def test_bf16_is_as_accurate_as_stock(family, backend):
    def error(fuse):
        model = build(family).bfloat16()
        if fuse:
            mm.fuse_model(model)
        _, grads = step(model, models.packed(documents))
        return torch.stack([(grads[name] - x).norm() / x.norm() for name, x in exact.items()]).median()

    documents = models.documents([40, 25, 60])
    exact = models.reference(build(family, "eager").bfloat16().double(), documents)[1]
    assert error(fuse=True) <= 1.5 * error(fuse=False)


def saved_bytes(model):
    storages, weights = {}, {x.data_ptr() for x in model.parameters()}

    def pack(x):
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        output = model(torch.randn(2, 64, 72, requires_grad=True))
    assert output.requires_grad
    return sum(size for pointer, size in storages.items() if pointer not in weights)


@pytest.mark.parametrize(("family", "ops"), [("llama", None), ("llama", []), ("gemma2", None), ("nemotron", None)])
def test_an_mlp_in_tiles(family, ops, backend):
    model = build(family)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert "mlp_tile_tokens" in rows(mm.fuse_model(model, ops, mlp_tile_tokens=5), "swapped")
    assert_same(step(model), eager(family))
    if family == "llama":
        assert saved_bytes(model.model.layers[0].mlp) == 2 * 64 * 72 * 4, "only the input is kept"


def test_tiles_refuse_weights_that_are_gone_by_the_backward_pass(patched):
    mm.fuse_model(mlp := build("llama").model.layers[0].mlp, mlp_tile_tokens=2)
    weights = {name: 2 * x for name, x in mlp.named_parameters()}
    with pytest.raises(mm.UnsupportedError, match="other weights"):
        torch.func.functional_call(mlp, weights, torch.ones(1, 5, 72)).sum().backward()


def test_a_fused_model_passes_the_strict_check(caplog):
    with mm.apply_transformers_attention_patch(strict=True):
        mm.fuse_model(model := build("llama"), mlp_tile_tokens=5)
        mm.check_model(model)
    assert not caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("whole", [True, False])
def test_compiled(whole, patched):
    mm.fuse_model(model := build("gemma2"), mlp_tile_tokens=16)
    for part in [model] if whole else model.model.layers:
        part.compile(backend="aot_eager")
    try:
        for _ in range(2):
            assert_same(step(model), eager("gemma2"))
            local = mm.shard_batch(models.packed(DOCUMENTS))
            output = model(**local)
            assert output.logits is None
            torch.testing.assert_close(-mm.token_log_probs(model, local).log_probs.sum() / 24, output.loss)
    finally:
        torch.compiler.reset()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"ops": ["rope", "layer_norm"]}, "'layer_norm', which is unknown"), ({"mlp_tile_tokens": 0}, "positive number")],
)
def test_bad_arguments_change_nothing(arguments, message):
    model = build("llama", "eager")
    with pytest.raises(mm.InputError, match=message):
        mm.fuse_model(model, **arguments)
    assert not any("forward" in vars(x) for x in without_shared_rotary(model).modules())


def test_the_heads_input_is_freed_before_the_layers_backward_pass(backend):
    model, inputs, alive = build("llama"), [], []
    mm.fuse_model(model)
    model.model.norm.register_forward_hook(lambda _, x, y: inputs.append(weakref.ref(y.untyped_storage())))
    model.model.layers[0].mlp.register_full_backward_hook(lambda *_: alive.append(inputs[0]() is not None))
    gc.disable()
    try:
        step(model)
    finally:
        gc.enable()
    assert alive == [False]


@pytest.mark.parametrize("op", sorted(ALL))
def test_a_second_derivative_is_refused(patched, op):
    mm.fuse_model(model := build("llama"), [op])
    with pytest.raises(mm.UnsupportedError, match="no second derivative"):
        torch.autograd.grad(model(**models.packed(DOCUMENTS)).loss, model.model.embed_tokens.weight, create_graph=True)


def shallow_copy(module, copy_one):
    copied = copy_one(module)
    copied._parameters = dict(module._parameters)
    copied._modules = {name: shallow_copy(child, copy_one) for name, child in module._modules.items()}
    return copied


def replica(module):
    """As nn.DataParallel makes it."""
    return shallow_copy(module, lambda part: part._replicate_for_data_parallel())


@pytest.mark.parametrize("op", sorted(ALL))
def test_a_shallow_copy_is_refused(patched, op):
    model, ids = without_shared_rotary(build("llama")), DOCUMENTS[0][None]
    with mm.fuse_model(model, [op]):
        unpickled = pickle.loads(pickle.dumps(model))
        copies = [shallow_copy(model, copy.copy), replica(model), replica(copy.deepcopy(model)), replica(unpickled)]
        if op != "loss":
            copies.append(replica(model.model))
        # PEFT calls the model's forward directly, and so runs none of its hooks.
        copies.append(replica(peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig("CAUSAL_LM"))))
        for copied in copies:
            with pytest.raises(mm.UnsupportedError, match="shallow copy"):
                copied(ids)
    torch.testing.assert_close(replica(model)(ids).logits, model(ids).logits)


def our_calls(layers):
    mm.fuse_model(model := build("llama", num_hidden_layers=layers))
    step(model)
    batch, files = mm.shard_batch(models.packed(DOCUMENTS)), []
    sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename))
    try:
        model(**batch)
    finally:
        sys.setprofile(None)
    folders = tuple(str(Path(mm.__file__).parent / folder) for folder in ("ops", "core", "patches/fusion"))
    return sum(file.startswith(folders) for file in files)


def test_a_fused_layer_makes_few_python_calls(patched):
    assert 0 < our_calls(layers=3) - our_calls(layers=2) <= 100


def test_an_mlp_in_tiles_is_validated_once_in_a_pass(patched):
    mm.fuse_model(mlp := build("llama").model.layers[0].mlp, mlp_tile_tokens=2)
    with mock.patch.object(mlps, "_state", wraps=mlps._state) as validate:
        mlp(torch.ones(1, 9, 72)).sum().backward()
    assert validate.call_count == 1


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_a_change_of_mode_keeps_all_that_is_fused(family, tmp_path):
    build(family, "eager").save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)  # Only this turns on the hub's kernels.
    mm.fuse_model(model)
    fused = [name for name, module in model.named_modules() if is_fused(module)]
    assert "model.norm" in fused
    assert [name for name, module in model.train().eval().named_modules() if is_fused(module)] == fused
