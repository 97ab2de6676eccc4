"""Router replay, against an eager model whose routers are made to pick the given experts."""

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.verification import assert_close
from mm_fsdp_ops.patches.transformers.structure import expert_counts
from ut import models, trees
from ut.ranks import run_ranks
from ut.sweep import shrink
from ut.training.test_shared_prefixes import assert_exact

pytestmark = pytest.mark.skipif(models.VERSION < (5, 17), reason="the reference hooks transformers 5's routers")


def with_picks(samples):
    """Picks follow from the token, so that prefixes stay shared. No sample has a record for its last token."""
    for sample in samples:
        first = sample["input_ids"][..., None] + torch.arange(2)
        sample["routed_experts"] = torch.stack([first % 8, (first + 3) % 8], -1).to(torch.uint8)
        sample["routed_experts"][:, -1] = 0
    return samples


class _Forced(torch.nn.Module):
    """Qwen3-MoE, with its router written out."""

    def __init__(self):
        super().__init__()
        eager = models.build("qwen3_moe", "eager", norm_topk_prob=True)
        self.model, self.lm_head, self.picks = eager.model, eager.lm_head, None
        for number, layer in enumerate(self.model.layers):
            layer.mlp.gate.register_forward_hook(lambda gate, args, _, number=number: self.route(gate, args[0], number))

    def route(self, gate, hidden, number):
        logits, picks = hidden.flatten(0, -2) @ gate.weight.T, self.picks[0, :, number].long()
        return logits, logits.gather(1, picks).softmax(1), picks

    def forward(self, routed_experts, **inputs):
        self.picks = routed_experts
        return type("Output", (), {"logits": self.lm_head(self.model(**inputs).last_hidden_state)})


def _on_a_ring():
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(ring_size=2, extra_parallel_sizes=[2], timeout=60)
    model = models.build("qwen3_moe", norm_topk_prob=True)
    mm.parallelize_model(model, activation_checkpointing=True, expert_parallel=True, check=False)
    mm.fuse_model(model)
    assert_exact(model, _Forced(), with_picks(trees.samples_of(trees.random_tree(1))))


def test_recomputed_split_and_shared_on_a_ring():
    run_ranks(2, _on_a_ring)


@pytest.mark.skipif(models.VERSION < (5, 27), reason="the families are shrunk for this release")
@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3", "gpt_oss", "mixtral", "qwen3_5_moe_text"])
def test_each_kind_of_router(patched, family):
    """Replaying a model's own picks changes nothing. Other picks reach the experts, with scores that are not 0."""
    grouped = {"n_group": 2, "topk_group": 1, "topk_method": "group_limited_greedy"} if "deepseek" in family else {}
    model, seen = shrink.build(family, "flash_attention_2"), []
    for module in model.modules():
        vars(module).update({name: value for name, value in grouped.items() if hasattr(module, name)})
        if type(module).__name__.endswith("Experts"):
            module.register_forward_pre_hook(lambda _, args: seen.append(args[1:3]))
    ids = models.documents([9])[0][None]
    live = model(ids).logits
    own = torch.stack([picks for picks, _ in seen], 1)[None]
    assert_close(model(ids, routed_experts=own).logits, live, 1e-6)

    seen.clear()
    others = (own + 1) % expert_counts(model.config)[0]
    model(ids, routed_experts=others)
    assert torch.equal(torch.stack([picks for picks, _ in seen], 1)[None], others)
    assert all(scores.requires_grad and scores.all() for _, scores in seen)


def test_what_cannot_be_replayed(patched):
    model, (sample,) = models.build("qwen3_moe"), with_picks(trees.samples_of([[5, 6, 7]]))
    ids, picks = sample["input_ids"], sample["routed_experts"]
    for wrong, message in (picks[:, :, :1], "Pass integers shaped"), (picks + 8, "Count them from 0"):
        with pytest.raises(mm.InputError, match=message):
            model(ids, routed_experts=wrong)
    with pytest.raises(mm.InputError, match="has no experts"):
        models.build("qwen3")(ids, routed_experts=picks)
    with pytest.raises(mm.UnsupportedError, match="do not pick by topk"):
        models.build("phimoe", num_local_experts=8)(ids, routed_experts=picks)
    model.model.layers[0].mlp = checkpoint_wrapper(model.model.layers[0].mlp)
    with pytest.raises(mm.UnsupportedError, match="route anew"):
        model(ids, routed_experts=picks)


@pytest.mark.parametrize("family", models.available("qwen3_moe", "qwen3_5", "qwen3_next"))
def test_layers_that_we_wrap_are_still_recomputed(patched, family):
    model, calls = models.build(family), []
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.model.layers[0].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
    model(**mm.shard_batch(models.packed(models.documents([5, 4])))).loss.backward()
    assert len(calls) == 2
