"""A hook on a weight's gradient does under parallelize_model what it does in one process."""

import peft
import pytest
import torch

import mm_fsdp_ops as mm
from ut import models
from ut.ranks import run_ranks

DOCS = models.documents([25, 7, 6])


def _hook(model):
    """Clamping is not linear, so it would show a hook that gets one rank's share."""
    model.get_input_embeddings().weight.register_hook(lambda grad: grad * (torch.arange(models.VOCAB) > 50)[:, None])
    model.model.layers[0].mlp.up_proj.weight.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
    model.model.layers[1].mlp.gain.register_hook(lambda grad: grad.clamp(min=0))
    return model.model.norm.weight.register_hook(torch.zeros_like)


def _built(implementation, gain_dtype):
    model = models.build("qwen3", implementation)
    mlp = model.model.layers[1].mlp
    mlp.gain = torch.nn.Parameter(torch.ones(48, dtype=gain_dtype))
    mlp.register_forward_hook(lambda mlp, _, x: x * mlp.gain.float())
    return model


def _assert_trains_alike(ours, eager):
    for _ in range(2):
        ours(**mm.shard_batch(models.packed(DOCS))).loss.backward()
    expected = {name: 2 * x for name, x in models.reference(eager, DOCS)[1].items()}
    models.assert_same_gradients(models.gradients(ours), expected)


def _hooks(early):
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(ring_size=2)
    # A weight of another dtype is replicated, and not sharded.
    ours, eager = (_built(x, torch.float64 if early else torch.float32) for x in ("flash_attention_2", "eager"))
    handle = _hook(ours) if early else None
    mm.parallelize_model(ours, activation_checkpointing=True, check=False)
    (handle or _hook(ours)).remove()
    _hook(eager).remove()
    _assert_trains_alike(ours, eager)


@pytest.mark.parametrize("early", [True, False])
def test_a_hook_gets_the_gradient_of_one_process(early):
    run_ranks(2, _hooks, early)


def _osf():
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(ring_size=2)
    config = peft.OSFConfig(target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
    ours, eager = (peft.get_peft_model(models.build("llama", x), config) for x in ("flash_attention_2", "eager"))
    _assert_trains_alike(mm.parallelize_model(ours), eager)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(peft, "OSFConfig"), reason="this PEFT has no OSF")
def test_osf_still_projects_its_gradients():
    run_ranks(2, _osf)


def _after_accumulation():
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state()
    model, seen = models.build("llama"), []
    handle = model.lm_head.weight.register_post_accumulate_grad_hook(seen.append)
    with pytest.raises(mm.UnsupportedError, match="Register it after parallelize_model"):
        mm.parallelize_model(model)
    handle.remove()
    mm.parallelize_model(model).lm_head.weight.register_post_accumulate_grad_hook(seen.append)
    model(**mm.shard_batch(models.packed(DOCS))).loss.backward()
    assert [id(x) for x in seen] == [id(model.lm_head.weight)]


def test_a_hook_after_accumulation_must_be_registered_afterwards():
    run_ranks(2, _after_accumulation)
