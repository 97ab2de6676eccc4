"""The two operators' signatures, argument checks and autograd rule."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.emulator.fusion_attention.arithmetic import Computation
from mm_fsdp_ops.emulator.fusion_attention.masks import Sparsity
from mm_fsdp_ops.emulator.fusion_attention.shapes import Shapes
from mm_fsdp_ops.emulator.kernel import require

INT_MAX = 2147483647


def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = INT_MAX,
    next_tockens: int = INT_MAX,
    inner_precise: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    """`torch_npu.npu_fusion_attention` on CPU tensors. The arguments mean what the vendor documents.

    Args:
        query, key, value: In `input_layout`, which is BNSD, BSND, BSH, SBH or TND; fp16, bf16 or fp32.
        head_num: The number of query heads.
        pse: A bias, which is added to the scores before `scale` multiplies them. `scale` defaults to 1.
        atten_mask: True hides a key. Without a mask, `sparse_mode`, `pre_tockens`, `next_tockens` and `prefix` are
            ignored. Sparse modes 2 to 4 take the 2048 x 2048 upper triangle.
        keep_prob: One minus the dropout rate. As on the device, a caller's `seed` and `offset` are overwritten.
        inner_precise: 2 gives zeros for a query whose keys are all masked. Otherwise its output is undefined.
        actual_seq_qlen, actual_seq_kvlen: For TND, lists of where each segment ends, with no leading 0.
        softmax_layout: "TND" stores TND statistics token by token, and "" as one `[N, length]` block for each segment.
        sink: One fp32 logit for each head.
        padding_mask, dropout_mask: Must be None.
        gen_mask_parallel, sync: Have no effect on a result.

    Returns:
        `(out, softmax_max, softmax_sum, softmax_out, seed, offset, numels)`. Only `out` is differentiable. It has the
        layout of `query`. The two statistics are fp32, `[B, N, S, 8]` or for TND `[T, N, 8]`.
    """
    require(dropout_mask is None, "dropout_mask is not emulated: the vendor does not document its bit order")
    shapes = Shapes(query, key, value, head_num, input_layout)
    segments = shapes.segments(actual_seq_qlen, actual_seq_kvlen)
    sparsity = Sparsity(shapes, segments, atten_mask, sparse_mode, pre_tockens, next_tockens, prefix)
    seed = int(torch.randint(2**62, ())) if keep_prob < 1 else 0
    computation = Computation(shapes, sparsity, scale, keep_prob, inner_precise, softmax_layout, seed)
    _check(computation, query, pse, padding_mask, sink)
    out, maxima, sums = _Differentiable.apply(computation, query, key, value, pse, sink)
    return out, maxima, sums, query.new_empty(0), seed, 0, _score_count(computation)


def npu_fusion_attention_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    *,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    softmax_max: Tensor | None = None,
    softmax_sum: Tensor | None = None,
    softmax_in: Tensor | None = None,
    attention_in: Tensor | None = None,
    scale_value: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = INT_MAX,
    next_tockens: int = INT_MAX,
    inner_precise: int = 0,
    seed: int = 0,
    offset: int = 0,
    numels: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
    """`torch_npu.npu_fusion_attention_grad` on CPU tensors. It trusts the statistics and output that it is given.

    Args:
        dy: The gradient of the output, and shaped like it.
        softmax_max, softmax_sum, attention_in: The forward operator's statistics and output. All three are required.
        seed, offset, numels: The forward operator's last three results, which repeat its dropout.
        scale_value: The forward operator's `scale`.
        softmax_in: Is not read.
        query, key, value, head_num, input_layout, pse, padding_mask, atten_mask, keep_prob, pre_tockens, next_tockens,
            inner_precise, prefix, actual_seq_qlen, actual_seq_kvlen, sparse_mode, gen_mask_parallel, sync,
            softmax_layout, sink: As for `npu_fusion_attention`.

    Returns:
        `(dq, dk, dv, dpse, dsink)`, each shaped like its input.
    """
    shapes = Shapes(query, key, value, head_num, input_layout)
    segments = shapes.segments(actual_seq_qlen, actual_seq_kvlen)
    sparsity = Sparsity(shapes, segments, atten_mask, sparse_mode, pre_tockens, next_tockens, prefix)
    computation = Computation(shapes, sparsity, scale_value, keep_prob, inner_precise, softmax_layout, seed + offset)
    _check(computation, query, pse, padding_mask, sink)
    if softmax_max is None or softmax_sum is None or attention_in is None:
        raise RuntimeError("npu_fusion_attention_grad (emulated): softmax_max, softmax_sum and attention_in are needed")
    one_wide = atten_mask is not None and sparse_mode == 4 and pre_tockens + next_tockens == 0
    require(not (shapes.packed and one_wide), "the TND backward needs pre_tockens + next_tockens > 0")
    require(not shapes.packed or query.shape[-1] <= 512, "the TND backward takes heads of at most 512")
    expected = shapes.statistics_shape()
    for statistic in softmax_max, softmax_sum:
        require(statistic.dtype == torch.float32 and statistic.shape == expected, f"statistics must be fp32 {expected}")
    for tensor in dy, attention_in:
        require(tensor.dtype == query.dtype and tensor.dim() == query.dim(), "dy and attention_in must be like query")
    require(keep_prob == 1 or numels == _score_count(computation), "dropout needs the forward's numels")
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return computation.backward((query, key, value), dy, attention_in, (softmax_max, softmax_sum), pse, sink)


def _check(
    computation: Computation, query: Tensor, pse: Tensor | None, padding_mask: Tensor | None, sink: Tensor | None
) -> None:
    shapes = computation.shapes
    require(padding_mask is None, "padding_mask is not supported")
    require(0 < computation.keep_prob <= 1, f"keep_prob must be in (0, 1], got {computation.keep_prob}")
    require(computation.inner_precise in (0, 1, 2), f"inner_precise must be 0, 1 or 2, got {computation.inner_precise}")
    require(
        computation.softmax_layout in (("", "TND") if shapes.packed else ("",)), "softmax_layout is '', or TND for TND"
    )
    require(pse is None or pse.dtype == query.dtype, "pse must have the dtype of query")
    require(pse is None or computation.sparsity.mode < 7, "sparse modes 7 and 8 take no pse")
    require(sink is None or (sink.dtype == torch.float32 and sink.shape == (shapes.heads,)), "sink must be fp32 [N]")


def _score_count(computation: Computation) -> int:
    pairs = sum(q_len * k_len for q_len, k_len in (segment.sizes for segment in computation.sparsity.segments))
    return computation.shapes.batch * computation.shapes.heads * pairs


class _Differentiable(torch.autograd.Function):
    """The vendor's rule: the gradients that reach the statistics are dropped, with no error."""

    @staticmethod
    def forward(ctx: Any, computation: Computation, *inputs: Any) -> Any:
        with torch.autocast("cpu", enabled=False):
            results = computation.forward(*inputs)
        ctx.computation = computation
        ctx.save_for_backward(*inputs, *results)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        query, key, value, pse, sink, out, maxima, sums = ctx.saved_tensors
        *dinputs, dsink = ctx.computation.backward((query, key, value), grads[0], out, (maxima, sums), pse, sink)
        return None, *dinputs, None if sink is None else dsink
