"""Expert parallelism, the balancing loss and clipping together, against one eager process."""

from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import mm_fsdp_ops as mm
from mm_fsdp_ops.emulator import emulate_torch_ops
from mm_fsdp_ops.ops.verification import assert_close
from ut import models, moe
from ut.meshes import pairwise
from ut.ranks import run_ranks

pytestmark = moe.needs_registry
LENGTHS = [9, 2, 14, 5]
ON_EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def _start(mesh, backend="torch"):
    """A mesh is the world, the expert ranks, Ulysses, the ring and the copies."""
    _, experts, *sizes = mesh
    mm.apply_transformers_attention_patch(backend, strict=True)
    return mm.init_parallel_state(*sizes, extra_parallel_sizes=[experts])


def _train_alike(state, family, model, eager, steps=3):
    optimizers = [torch.optim.SGD(x.parameters(), lr=0.5, momentum=0.5) for x in (model, eager)]
    for step in range(steps):
        samples = moe.samples(family, LENGTHS, step)
        expected = moe.stock_step(eager, samples)
        batch = mm.pack_samples(samples[state.dp_rank :: state.dp_size], eager.config)
        output = model(**mm.shard_batch(batch), **moe.asking(eager))
        output.loss.backward()
        dist.all_reduce(loss := output.loss.detach() / dist.get_world_size())
        assert_close(loss, expected.loss, 1e-4, "loss")
        if moe.asking(eager):
            assert_close(output.aux_loss, expected.aux_loss, 1e-5, "balancing loss")
        models.assert_same_gradients(models.gradients(model), models.gradients(eager))
        norm = mm.clip_grad_norm(model, 0.1)
        assert type(norm) is torch.Tensor
        assert norm > 0.1
        assert_close(norm, torch.nn.utils.clip_grad_norm_(eager.parameters(), 0.1), 1e-4, "norm")
        gradients = models.gradients(model)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    ours = dict(model.named_parameters())
    for name, stock in eager.named_parameters():
        assert_close(ours.pop(name).full_tensor(), stock, 1e-4, name)
    assert not ours
    return gradients


def _three_steps(mesh, family, backend):
    state, model = _start(mesh, backend), moe.build(family)
    handle = mm.fuse_model(model, ["experts"]) if mesh[1] == 1 or backend == "torch" else None
    mm.parallelize_model(model, expert_parallel=True, activation_checkpointing=mesh[3] > 1, check=family == "gpt_oss")
    if mesh[1] > 1:
        if handle:
            handle.undo()
        assert "expert parallelism runs it" in str(mm.fuse_model(model, ["experts"]))
    weight = next(x for name, x in model.named_parameters() if name.endswith("experts.down_proj"))
    assert weight.to_local().numel() == weight.numel() * mesh[4] // mesh[0]
    _train_alike(state, family, model, moe.build(family, "eager"))


MESHES = [(4, 2, 1, 2, 1), (4, 4, 1, 1, 1), (2, 1, 1, 2, 1), (4, 2, 2, 1, 2), (2, 2, 1, 2, 1)]


@pairwise(MESHES[:2], ["qwen3_moe", "gpt_oss"])
def test_three_steps(mesh, family, backend):
    run_ranks(mesh[0], _three_steps, mesh, family, backend)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "mesh", "backend"),
    [
        (family, MESHES[(row + turn) % len(MESHES)], ("torch", "npu-emulated")[(row + turn) % 2])
        for row, family in enumerate(moe.SETTINGS)
        for turn in ((2, 3) if family in ("qwen3_moe", "gpt_oss") else (0, 3))
    ],
)
def test_three_steps_of_each_family(family, mesh, backend):
    models.model_class(family)
    if mesh[4] > 1 and torch.__version__ < "2.8":
        pytest.skip("its HSDP needs device events, which a CPU lacks")
    run_ranks(mesh[0], _three_steps, mesh, family, backend)


def _idle_rank():
    state = _start((2, 2), "npu-emulated")
    settings = {"num_experts": 4, "num_experts_per_tok": 1}
    model, eager = (
        moe.send_all_to_first_expert(moe.build("qwen3_moe", x, **settings)) for x in ("flash_attention_2", "eager")
    )
    mm.parallelize_model(model, expert_parallel=True, activation_checkpointing=True)
    with emulate_torch_ops():  # Fresh buffers are full of NaN.
        gradients = _train_alike(state, "qwen3_moe", model, eager, steps=2)
    for name in (x for x in gradients if ".experts." in x):
        assert gradients[name][0].any()
        assert not gradients[name][1:].any()


def test_a_rank_whose_experts_get_no_tokens():
    run_ranks(2, _idle_rank)


def _waits():
    _start((2, 2), "npu-emulated")
    model = mm.parallelize_model(moe.build("gpt_oss"), check=False, expert_parallel=True)
    local = mm.shard_batch(models.packed(models.documents([9, 4])))
    with emulate_torch_ops() as costs:
        model(**local).loss.backward()
    return [(x.kind, x.operator) for x in costs if "experts" in x.module or "balancing" in x.module]


def test_the_host_waits_once_in_a_layer():
    assert run_ranks(2, _waits) == [[("sync", "tolist")] * models.SMALL["num_hidden_layers"]] * 2


def _with_lora_and_a_hook(family):
    state = _start((2, 2))

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=ON_EXPERTS, init_lora_weights=False)
        model = peft.get_peft_model(model, config)
        weight = next(x for name, x in model.named_parameters() if name.endswith("down_proj"))
        weight.requires_grad_().register_hook(lambda grad: grad.flip(0) / grad.norm())
        return model

    model, eager = (adapted(moe.build(family, x)) for x in ("flash_attention_2", "eager"))
    mm.parallelize_model(model, check=False, expert_parallel=True, activation_checkpointing=True)
    _train_alike(state, family, model, eager, steps=2)
    ids = models.documents([7])[0][None]
    with torch.no_grad(), model.disable_adapter(), eager.disable_adapter():
        assert_close(model(input_ids=ids).logits, eager(input_ids=ids).logits, 1e-4)


@pytest.mark.parametrize("family", ["qwen3_moe", pytest.param("gpt_oss", marks=pytest.mark.slow)])
def test_lora_and_gradient_hooks_on_split_experts(family):
    run_ranks(2, _with_lora_and_a_hook, family)


def _gathers():
    _start((4, 2))
    model = mm.parallelize_model(moe.build("qwen3_5_moe_vl"), expert_parallel=True, activation_checkpointing=True)
    local, groups = (
        mm.shard_batch(models.packed(models.documents([9]))),
        torch.distributed.fsdp._fully_shard._fsdp_param_group,
    )
    with mock.patch.object(groups, "foreach_all_gather", wraps=groups.foreach_all_gather) as gather:
        model(**local).loss.backward()
    return sum(".experts." in call.args[0][0]._param_fqn for call in gather.call_args_list)


@pytest.mark.slow
def test_experts_are_gathered_twice_although_a_shared_expert_follows_them():
    models.model_class("qwen3_5_moe_vl")
    assert run_ranks(4, _gathers) == [2 * models.SMALL["num_hidden_layers"]] * 4


def _refusals():
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state()
    with pytest.raises(mm.InputError, match="extra_parallel_sizes"):
        mm.parallelize_model(moe.build("qwen3_moe"), expert_parallel=True)
    mm.destroy_parallel_state()
    mm.init_parallel_state(extra_parallel_sizes=[4])
    with pytest.raises(mm.InputError, match="LlamaForCausalLM has no experts"):
        mm.parallelize_model(models.build("llama"), expert_parallel=True)
    model = moe.build("qwen3_moe", num_experts=6)
    with pytest.raises(mm.InputError, match=r"6 experts .* one of \[1, 2\]"):
        mm.parallelize_model(model, expert_parallel=True)
    model.model.layers[1].mlp.experts.has_secret = True
    with pytest.raises(mm.UnsupportedError, match=r"layers\.1\.mlp\.experts cannot be split .* has_secret"):
        mm.parallelize_model(model, expert_parallel=True)
    model = moe.build("qwen3_moe")
    experts = model.model.layers[0].mlp.experts
    torch.nn.utils.parametrize.register_parametrization(experts, "down_proj", torch.nn.Tanh())
    with pytest.raises(mm.UnsupportedError, match="down_proj is computed"):
        mm.parallelize_model(model, expert_parallel=True)
    experts.forward = lambda x, *_: x
    with pytest.raises(mm.UnsupportedError, match="a forward of its own"):
        mm.parallelize_model(model, expert_parallel=True)
    assert not any(isinstance(x, DTensor) for x in model.parameters())


def test_refusals():
    run_ranks(4, _refusals)
