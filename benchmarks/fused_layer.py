"""A decoder layer's launches and bytes outside matrix products and attention. They are COUNTED, on the emulated path.

python benchmarks/fused_layer.py

The layer has Qwen3-8B's proportions at a sixteenth of its width, in bf16. A call of an Ascend operator is one launch,
which reads its operands and writes its results once. A strided operand of one, or of a product, costs a copy first.
"""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from moved_bytes import ByteCounter
from targets import Target, conclude
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import Qwen3Config, Qwen3Model

import mm_fsdp_ops as mm
from mm_fsdp_ops import emulator
from mm_fsdp_ops.emulator import rms_norm, swiglu

SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 8,
}
TOKENS = 512
OPERATORS = (
    (emulator, "npu_rms_norm"),
    (rms_norm, "npu_rms_norm_backward"),
    (emulator, "npu_rotary_mul"),
    (emulator, "npu_rotary_mul_backward"),
    (emulator, "npu_swiglu"),
    (swiglu, "npu_swiglu_backward"),
)


class Counter(ByteCounter):
    launches, is_paused = 0, False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_paused:
            return operator(*args, **kwargs or {})
        if operator.overloadpacket.__name__ == "mm":
            self.copy_strided(*(x for x in args if not x.T.is_contiguous()))
            return operator(*args)
        before, result = self.bytes, super().__torch_dispatch__(operator, types, args, kwargs)
        self.launches += self.bytes > before
        return result

    def copy_strided(self, *operands: Tensor) -> None:
        self.launches += sum(not x.is_contiguous() for x in operands)
        self.make_contiguous(*operands)

    def as_one_launch(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any) -> Any:
            self.is_paused = True
            result, operands = function(*args), [x for x in args if isinstance(x, Tensor)]
            self.is_paused = False
            self.copy_strided(*operands)
            self.launches += 1
            self.bytes += sum(x.nbytes for x in (*operands, *tree_leaves(result)))
            return result

        return counted


class NoAttention(torch.autograd.Function):
    """Gives tensors in the layout that Ascend's operator gives."""

    @staticmethod
    def forward(ctx: Any, *qkv: Tensor) -> Tensor:
        ctx.shapes = [x.transpose(1, 2).shape for x in qkv]
        return qkv[0].new_empty(ctx.shapes[0])

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Any:
        return tuple(dout.new_empty(shape).transpose(1, 2) for shape in ctx.shapes)


def count(fuse: bool) -> Counter:
    model = Qwen3Model(Qwen3Config(**SHAPE, num_hidden_layers=1, vocab_size=8, attn_implementation="eager")).bfloat16()
    if fuse:
        mm.fuse_model(model)
    x, counter = torch.randn(1, TOKENS, SHAPE["hidden_size"]).bfloat16().requires_grad_(), Counter()
    tables, dy = model.rotary_emb(x, torch.arange(TOKENS)[None]), torch.ones_like(x)
    mock.patch(
        f"{Qwen3Model.__module__}.eager_attention_forward", lambda _, *qkv, **__: (NoAttention.apply(*qkv[:3]), None)
    ).start()
    for module, name in OPERATORS:
        mock.patch.object(module, name, counter.as_one_launch(getattr(module, name))).start()
    with counter:
        model.layers[0](x, position_embeddings=tables).backward(dy)
    mock.patch.stopall()
    return counter


if __name__ == "__main__":
    mm.apply_transformers_attention_patch("npu-emulated", strict=True)
    stock, fused, hidden = count(fuse=False), count(fuse=True), TOKENS * SHAPE["hidden_size"] * 2
    targets = [
        Target("launches, stock", stock.launches),
        Target("launches, fused", fused.launches),
        Target("bytes over the hidden states', stock", stock.bytes / hidden),
        Target("bytes over the hidden states', fused", fused.bytes / hidden),
        Target("launches, fused over stock", fused.launches / stock.launches, most=0.5),
        Target("bytes, fused over stock", fused.bytes / stock.bytes, most=0.5),
    ]
    conclude("Counted for the NPU path, forward and backward", targets)
