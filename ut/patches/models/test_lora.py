"""LoRA through PEFT, under FSDP2 and context parallelism."""

import pytest
import torch

import mm_fsdp_ops as mm
from ut import models
from ut.ranks import run_ranks
from ut.training.test_fsdp import assert_matches, step

FAMILIES = models.available("qwen3", "qwen3_vl", "qwen3_5_vl")


def _train(sizes):
    mm.apply_transformers_attention_patch()
    state = mm.init_parallel_state(**sizes, timeout=60)
    for family in FAMILIES:
        model = mm.parallelize_model(models.with_lora(models.build(family)), check=False, activation_checkpointing=True)
        if "vl" in family:
            data = [[models.sample(family, 2, (4, 4), 3), models.sample(family, 4)], [models.sample(family, 5)]]
            batch = mm.pack_samples(data[state.dp_rank], model.config)
        else:
            data = [models.documents([3, 11]), models.documents([5])]
            batch = models.packed(data[state.dp_rank])
        expected = models.expected(family, [x for xs in data[: state.dp_size] for x in xs], lora=True)
        assert all("lora" in name for name in expected[1])
        assert_matches(step(model, [batch]), expected)


@pytest.mark.parametrize("sizes", [{}, {"ring_size": 2}])
def test_adapters_train_exactly(sizes):
    run_ranks(2, _train, sizes)


def _fp32_adapters():
    mm.apply_transformers_attention_patch()
    mm.init_parallel_state(ulysses_size=2)
    model, docs = mm.parallelize_model(models.with_lora(models.build("qwen3").bfloat16())), models.documents([30, 50])
    assert {x.dtype for x in model.parameters()} == {torch.bfloat16, torch.float32}
    assert_matches(
        step(model, [models.packed(docs)]),
        models.expected("qwen3", docs, lora=True),
        6e-2,
    )


def test_fp32_adapters_on_a_bf16_model():
    run_ranks(2, _fp32_adapters)
