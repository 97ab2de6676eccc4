"""Keeps a NaN or an inf from the tokens that do not attend to it.

A mask gives a hidden key the weight 0, but 0 * NaN is NaN. So the kernel gets zeros in place of the bad tokens, and
NaN is then written into the results that depend on them. The other results keep every bit. A token is also bad if it
is so large that a product with it could overflow.
"""

import functools
from abc import abstractmethod

import torch
from torch import Tensor
from torch.nn.functional import pad

from mm_fsdp_ops.core import settings
from mm_fsdp_ops.ops.attention.kernels.interface import (
    Gradients,
    Kernel,
    KernelCall,
    Partial,
    Scoring,
    accumulator_dtype,
)
from mm_fsdp_ops.ops.attention.kernels.spans import spans_on


class MaskingKernel(Kernel):
    """A kernel that hides keys by a mask. A subclass supplies the two passes for good tokens."""

    @abstractmethod
    def masks_strangers(self, call: KernelCall, scoring: Scoring) -> bool:
        """Whether one of its tiles may hold padded keys, or several documents."""

    @abstractmethod
    def _forward(self, q: Tensor, k: Tensor, v: Tensor, call: KernelCall, scoring: Scoring) -> Partial: ...

    @abstractmethod
    def _backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, merged: Partial, call: KernelCall, scoring: Scoring
    ) -> Gradients: ...

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: KernelCall, scoring: Scoring) -> Partial:
        """A query that is bad, or sees a bad key, gets NaN as its output and its LSE."""
        if not (self.masks_strangers(call, scoring) and _may_be_bad(q, k, v)):
            return self._forward(q, k, v, call, scoring)
        bad_queries, bad_keys = _bad(q), _bad(k, v)
        operands = _filled(q, bad_queries), _filled(k, bad_keys), _filled(v, bad_keys)
        out, lse, state = self._forward(*operands, call, scoring)
        spoiled = bad_queries | _queries_that_see(bad_keys, q.shape[1], call, scoring.mask)
        return Partial(_filled(out, spoiled, torch.nan), lse.clone().masked_fill_(spoiled[:, None], torch.nan), state)

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, merged: Partial, call: KernelCall, scoring: Scoring
    ) -> Gradients:
        """A spoiled query gives NaN to its own gradient and to those of the keys that it sees.

        It gives nothing if its output's gradient is zero, as for a padded query. Any call may have those, and they do
        see real keys.
        """
        if not (_may_be_bad(q) or (self.masks_strangers(call, scoring) and _may_be_bad(dout, k, v, merged.out))):
            return self._backward(dout, q, k, v, merged, call, scoring)
        bad_keys = _bad(k, v)
        spoiled = _bad(q, dout, merged.out) | _queries_that_see(bad_keys, q.shape[1], call, scoring.mask)
        lse = merged.lse.masked_fill(spoiled[:, None], torch.inf)  # Which makes all of the query's weights 0.
        operands = _filled(dout, spoiled), _filled(q, spoiled), _filled(k, bad_keys), _filled(v, bad_keys)
        grads = self._backward(*operands, Partial(_filled(merged.out, spoiled), lse, merged.state), call, scoring)
        spoiled &= (dout != 0).flatten(2).any(2)
        reached = _keys_seen_by(spoiled, k.shape[1], call, scoring.mask)
        dk, dv = (_filled(x, reached, torch.nan) for x in (grads.key, grads.value))
        return grads._replace(query=_filled(grads.query, spoiled, torch.nan), key=dk, value=dv)


def _may_be_bad(*tensors: Tensor) -> bool:
    """Whether these tensors need isolating. Off the CPU the answer is always yes, since looking would be a sync."""
    if settings.active and settings.active.backend == "npu-emulated":  # There the CPU stands for a device.
        return True
    for tensor in tensors:
        is_good = tensor.device.type == "cpu" and _norms(tensor).max().item() < _largest_norm(tensor.dtype)
        if not is_good:
            return True
    return False


def _norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32 if x.dtype == torch.float16 else None)


@functools.cache
def _largest_norm(dtype: torch.dtype) -> float:
    """The product of two vectors within this norm is finite, with room to scale it."""
    return torch.finfo(accumulator_dtype(dtype)).max ** 0.5 / 4


def _bad(*tensors: Tensor) -> Tensor:
    """`[B, S]`, True for a token that is bad in some head of some of these `[B, S, N, D]` tensors."""
    return ~torch.cat([_norms(x) < _largest_norm(x.dtype) for x in tensors], 2).all(2)


def _filled(x: Tensor, tokens: Tensor, value: float = 0.0) -> Tensor:
    """A clone keeps the strides, on which a kernel's rounding depends."""
    return x.clone().masked_fill_(tokens[:, :, None, None], value)


def _shown(mask: Tensor) -> Tensor:
    """`[B or 1, Sq or 1, Sk or 1]`, True where some head attends."""
    return (mask if mask.dtype == torch.bool else mask != -torch.inf).any(1)


def _queries_that_see(keys: Tensor, q_len: int, call: KernelCall, mask: Tensor | None) -> Tensor:
    """From `[B, Sk]` booleans to `[B, Sq]`. A mask that has a row for each query replaces the call's spans."""
    if mask is not None and mask.shape[2] > 1:
        return (_shown(mask) & keys[:, None]).any(2)
    keys = keys if mask is None else keys & _shown(mask)[:, 0]
    first, stop = (x.expand(len(keys), -1) for x in spans_on(keys.device, call, q_len, keys.shape[1]))
    before = pad(keys.int(), (1, 0)).cumsum(1, dtype=torch.int32)  # int64 would leave Ascend's AI Core.
    return before.gather(1, stop) > before.gather(1, first)


def _keys_seen_by(queries: Tensor, k_len: int, call: KernelCall, mask: Tensor | None) -> Tensor:
    """The reverse of `_queries_that_see`."""
    if mask is not None and mask.shape[2] > 1:
        return (_shown(mask) & queries[:, :, None]).any(1)
    first, stop = (x.expand_as(queries) for x in spans_on(queries.device, call, queries.shape[1], k_len))
    ones = queries.int()
    changes = ones.new_zeros(len(ones), k_len + 1).scatter_add_(1, first, ones).scatter_add_(1, stop, -ones)
    seen = changes.cumsum(1, dtype=torch.int32)[:, :-1] > 0
    return seen if mask is None else seen & _shown(mask)[:, 0]
