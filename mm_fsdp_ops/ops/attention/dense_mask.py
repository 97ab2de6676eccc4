"""4-D masks, brought into the one form that kernels take."""

from typing import NamedTuple

import torch
from torch import Tensor

from mm_fsdp_ops.ops.attention.engine import Attention, Tape
from mm_fsdp_ops.ops.attention.kernels.interface import Gradients, Scoring
from mm_fsdp_ops.sequence.cpu_copies import PerTensor


class DenseMask(NamedTuple):
    mask: Tensor
    """Boolean, unless it adds values other than 0 and -inf. The row of a query that sees no key is made to show
    every key, since kernels mishandle empty rows."""
    blind: Tensor | None
    """`[B, Sq, N, 1]` or broadcast to it: the queries that see no key. None if there are none."""


_prepared: PerTensor[DenseMask] = PerTensor()


def hidden_by(additive: Tensor) -> Tensor:
    """transformers writes a dtype's lowest value where it means -inf."""
    return additive <= torch.finfo(additive.dtype).min


def prepare_dense_mask(mask: Tensor) -> DenseMask:
    if (known := _prepared.get(mask)) is not None:
        return known
    hidden = hidden_by(mask) if mask.is_floating_point() else mask == 0
    blind = hidden.all(-1, keepdim=True)
    graded = ((mask != 0) & ~hidden).any() if mask.is_floating_point() else blind.new_zeros(())
    is_graded, any_blind = torch.stack([graded, blind.any()]).tolist()
    usable = mask.masked_fill(hidden, -torch.inf).masked_fill_(blind, 0) if is_graded else ~hidden | blind
    return _prepared.put(mask, DenseMask(usable, blind.transpose(1, 2) if any_blind else None))


class Masked:
    """Runs `inner` under a 4-D mask. A query that sees no key gets zero output, and passes no gradient on."""

    def __init__(self, inner: Attention, mask: DenseMask) -> None:
        self._inner, (self._mask, self._blind) = inner, mask

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tape]:
        out, tape = self._inner.forward(q, k, v, scoring._replace(mask=self._mask))
        return out if self._blind is None else out.masked_fill_(self._blind, 0), tape

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, tape: Tape, scoring: Scoring) -> Gradients:
        dout = dout if self._blind is None else dout.masked_fill(self._blind, 0)
        return self._inner.backward(dout, q, k, v, tape, scoring._replace(mask=self._mask))
