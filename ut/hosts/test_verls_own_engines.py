"""verl's FSDP and VeOmni engines under the patch, against verl on SDPA in one process with no patch.

Importing verl is slower than all the jobs, so each set of ranks starts once.
"""

import contextlib
import importlib
import importlib.util
import inspect
import io
import os
import re
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import mm_fsdp_ops as mm
from mm_fsdp_ops.distributed import state as parallel
from ut import models
from ut.hosts import verl_sft
from ut.ranks import run_ranks

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(importlib.util.find_spec("verl") is None, reason="needs verl: run scripts/test-hosts.sh"),
]

MANUAL = (verl_sft.ROOT / "docs/other-trainers.md").read_text(encoding="utf-8")
PATCH_FILE, FSDP_COMMAND, VEOMNI_COMMAND, VEOMNI_ALONE = re.findall(r"(?ms)^```\w+\n(.*?)^```", MANUAL)
ENVIRONMENT = verl_sft.environment("ut.hosts.veomni_in_fp32")
DOCUMENTS = models.documents([3, 7, 1])

SGD = ["optim.lr=0.1", "optim.clip_grad=1e9", "optim.weight_decay=0", "engine.use_torch_compile=false"]
FSDP = [*SGD, "optim.optimizer=SGD", "engine.strategy=fsdp2", "+engine.mixed_precision={param_dtype:fp32}"]
VEOMNI = [
    *SGD,
    "engine=veomni",
    "optim=veomni",
    "optim.lr_scheduler_type=constant",
    "engine.mixed_precision=true",
    "engine.moe_implementation=eager",  # The default needs a GPU or an NPU.
]
FUSED = "model.use_fused_kernels=true"
# VeOmni's engine cannot run on one CPU rank, so both engines are compared with this one.
STOCK = [*FSDP, "+model.override_config.attn_implementation=sdpa"]
ON_FOUR_RANKS = {  # verl's fused kernels stay in the model's class, so they come after its other jobs.
    "fsdp-2x2": [*FSDP, "engine.ulysses_sequence_parallel_size=2"],
    "fsdp-4x1": FSDP,
    "fsdp-1x4-fused": [*FSDP, FUSED, "engine.ulysses_sequence_parallel_size=4"],
    "veomni-2x2": [*VEOMNI, "engine.ulysses_parallel_size=2"],
    "veomni-2x2-fused": [*VEOMNI, FUSED, "engine.ulysses_parallel_size=2"],
    "veomni-4x1": VEOMNI,
    "veomni-4x1-fused": [*VEOMNI, FUSED],
}


def _start_verl():
    os.environ.update(ENVIRONMENT)
    importlib.import_module("verl.trainer.sft_trainer")
    dist.init_process_group("gloo")


def _train(folder, name, settings):
    """What verl logged, and whether our attention ran."""
    import hydra
    from veomni.distributed.parallel_state import clear_parallel_state
    from verl.trainer.sft_trainer import SFTTrainer

    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        config = hydra.compose("sft_trainer_engine", [*verl_sft.settings(folder, folder / name), *settings])
    with contextlib.redirect_stdout(io.StringIO()) as printed, mm.record_routes() as routes:
        SFTTrainer(config).fit()
    assert parallel.current is None
    clear_parallel_state()
    return printed.getvalue(), bool(routes)


def _refusal(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except mm.MMError as error:
        return str(error)
    return "no error"


def _against_eager(model, logits, group):
    """`logits` are the whole row's, from a gather that multiplies its gradient by the group's size."""
    eager = models.build("llama", "eager")
    expected = torch.cat([eager(document[None]).logits for document in DOCUMENTS], 1)
    logits.sin().sum().backward()
    expected.sin().sum().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad.div_(group.size()), group=group)
    pairs = [(logits, expected)]
    pairs += [(ours.grad, stock.grad) for ours, stock in zip(model.parameters(), eager.parameters(), strict=True)]
    return max(((actual - wanted).norm() / wanted.norm()).item() for actual, wanted in pairs)


def _verl_with_no_engine():
    from verl.utils import ulysses

    model, batch, group = models.build("llama"), models.packed(DOCUMENTS), dist.group.WORLD
    ulysses.set_ulysses_sequence_parallel_group(group)
    ids, positions, padding = ulysses.ulysses_pad_and_slice_inputs(batch["input_ids"], batch["position_ids"], 4)
    results = {"verl slices": _refusal(model, ids, position_ids=positions, use_cache=False)}

    mm.init_parallel_state(ulysses_group=ulysses.get_ulysses_sequence_parallel_group(), presharded=True)
    logits = model(ids, position_ids=positions, use_cache=False).logits
    results["verl alone"] = _against_eager(model, ulysses.gather_outputs_and_unpad(logits, 1, 1, padding), group)

    ulysses.set_ulysses_sequence_parallel_group(None)
    results["verl does not slice"] = _refusal(model, ids, position_ids=positions, use_cache=False)
    mm.destroy_parallel_state()
    return results


def _veomni_with_no_verl():
    from veomni.data import data_collator
    from veomni.distributed import parallel_state

    group = parallel_state.init_parallel_state(dp_size=2, ulysses_size=2, device_type="cpu").ulysses_group
    samples = [{"input_ids": ids, "labels": ids.clone(), "attention_mask": torch.ones_like(ids)} for ids in DOCUMENTS]
    batch = data_collator.MainCollator()(samples)
    del batch["labels"]
    model = models.build("llama", "veomni_flash_attention_2_with_sp")
    results = {"VeOmni slices": _refusal(model, **batch, use_cache=False)}

    exec(VEOMNI_ALONE, {})
    logits = data_collator.gather_outputs(model(**batch, use_cache=False).logits, gather_dim=1)
    results["VeOmni alone"] = _against_eager(model, logits[:, : sum(map(len, DOCUMENTS))], group)
    mm.destroy_parallel_state()
    parallel_state.clear_parallel_state()
    return results


def _vision_models():
    from verl.models.transformers.monkey_patch import apply_monkey_patch
    from verl.workers.engine.base import BaseEngineCtx

    def enter_mode(model, group):
        fused = types.SimpleNamespace(use_fused_kernels=True)
        engine = types.SimpleNamespace(module=model, ulysses_parallel_group=group, model_config=fused)
        with BaseEngineCtx(engine, "eval", disable_auto_offload=True):
            pass

    model = models.build("qwen3_vl")
    results = {"stock tower": _refusal(enter_mode, model, None)}
    results["capped logits"] = _refusal(enter_mode, models.build("gemma2"), None)
    results["sliced tower"] = _refusal(enter_mode, model, dist.group.WORLD)
    # VeOmni's own vision models do not import on the transformers that verl takes.
    with mock.patch.object(inspect.unwrap(type(model).forward), "__module__", "veomni.models"):
        results["VeOmni's tower"] = _refusal(model, DOCUMENTS[0][None])
    apply_monkey_patch(model)
    results["verl's tower"] = _refusal(enter_mode, model, None)
    return results


def _on_one_rank(folder):
    _start_verl()
    results = {"stock": _train(folder, "stock", STOCK)}
    with mock.patch("verl.workers.engine.base.BaseEngineCtx", None):
        results["moved hook"] = _refusal(mm.apply_transformers_attention_patch)
    mm.apply_transformers_attention_patch()
    return results | {"fsdp-1x1": _train(folder, "fsdp-1x1", FSDP)} | _vision_models()


def _on_four_ranks(folder):
    mm.apply_transformers_attention_patch()  # Before verl and VeOmni are imported.
    _start_verl()
    results = {name: _train(folder, name, settings) for name, settings in ON_FOUR_RANKS.items()}
    return results | _verl_with_no_engine() | _veomni_with_no_verl()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verl")
    verl_sft.write_model_and_data(folder)
    return folder


@pytest.fixture(scope="module")
def results(folder):
    return run_ranks(1, _on_one_rank, folder, fresh=True)[0] | run_ranks(4, _on_four_ranks, folder, fresh=True)[0]


def assert_trained_like_stock(name, printed, folder, results):
    stock_printed, stock_ran_ours = results["stock"]
    assert not stock_ran_ours
    for metric, count in ("train/loss", verl_sft.STEPS), ("train/grad_norm", verl_sft.STEPS), ("val/loss", 1):
        values = verl_sft.logged(printed, metric)
        assert len(values) == count
        assert values == pytest.approx(verl_sft.logged(stock_printed, metric), abs=1e-4)
    weights, before = verl_sft.saved_weights(folder / name), load_file(folder / "model/model.safetensors")
    torch.testing.assert_close(weights, verl_sft.saved_weights(folder / "stock"), atol=1e-4, rtol=0)
    assert max((weights[key] - before[key]).abs().max() for key in before) > 1e-2


@pytest.mark.parametrize("name", ["fsdp-1x1", *ON_FOUR_RANKS])
def test_sft(name, folder, results):
    printed, ran_ours = results[name]
    assert ran_ours
    assert_trained_like_stock(name, printed, folder, results)


@pytest.mark.parametrize("engine", ["fsdp", "veomni"])
def test_the_command_in_the_manual(engine, folder, results):
    command, settings = {"fsdp": (FSDP_COMMAND, FSDP), "veomni": (VEOMNI_COMMAND, VEOMNI)}[engine]
    (folder / "patch_attention.py").write_text(PATCH_FILE)
    variables = ENVIRONMENT | {"MODEL": f"{folder}/model", "DATA": f"{folder}/chats.parquet"}
    in_command = {word.partition("=")[0] for word in command.split()}
    added = [*verl_sft.settings(folder, folder / engine), *settings]
    added = [setting for setting in added if setting.partition("=")[0] not in in_command]
    assert_trained_like_stock(engine, verl_sft.launch(command, added, variables, folder), folder, results)


@pytest.mark.parametrize("name", ["verl alone", "VeOmni alone"])
def test_a_group_that_the_caller_gives_us(name, results):
    assert results[name] < 2e-5


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("verl slices", "verl slices sequences over 4 ranks, but .* joins 1"),
        ("verl does not slice", "verl slices sequences over 1 ranks, but .* joins 4"),
        ("VeOmni slices", "VeOmni slices sequences over 2 ranks, but .* joins 1"),
        ("moved hook", "BaseEngineCtx is missing. We have run verl 0.9.1"),
        ("stock tower", "no error"),
        ("capped logits", "ignore the final_logit_softcapping"),
        ("sliced tower", "takes images or audio"),
        ("verl's tower", "takes images or audio"),
        ("VeOmni's tower", "takes images or audio"),
    ],
)
def test_refusals(name, message, results):
    assert re.search(message, results[name])
