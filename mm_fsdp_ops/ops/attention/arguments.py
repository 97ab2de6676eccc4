"""What a caller passed to attention, under one set of names."""

import enum
from collections.abc import Hashable
from numbers import Integral
from typing import Any, NamedTuple

from torch import Tensor

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.core.settings import Settings
from mm_fsdp_ops.ops.attention.kernels.interface import Band
from mm_fsdp_ops.ops.attention.overlay import Overlay
from mm_fsdp_ops.sequence.boundaries import Offsets


class Layout(str, enum.Enum):
    """The order of a caller's dimensions. A kernel's is a `KernelLayout`."""

    NTD = "1NTD"
    """transformers' `[B, N, T, D]`. A row may hold several documents."""
    TND = "1TND"
    """`[B, T, N, D]`. A row may hold several documents."""
    BSND = "BSND"
    BNSD = "BNSD"


HEADS_FIRST = (Layout.NTD, Layout.BNSD)
_BY_NAME = {layout.value: layout for layout in Layout}


def parse_layout(name: object, argument: str) -> Layout:
    layout = _BY_NAME.get(name.upper()) if isinstance(name, str) else None
    if layout is None:
        raise InputError(f"{argument} is {name!r}. Pass one of {', '.join(_BY_NAME)}.")
    return layout


def band_of(causal: bool, window: Any) -> Band:
    """A window that is an int counts the query's own token, as in transformers. A pair is flash-attn's."""
    if window is None:
        return Band(None, 0 if causal else None)
    if isinstance(window, (int, Integral)) and int(window) >= 1:
        window = (int(window) - 1,) * 2
    if not (
        isinstance(window, (tuple, list)) and len(window) == 2 and all(isinstance(x, (int, Integral)) for x in window)
    ):
        raise InputError(f"sliding_window is {window!r}. Pass None, a positive integer or a (left, right) pair.")
    left, right = (None if side < 0 else int(side) for side in window)
    return Band(left, 0 if causal else right)


class Arguments(NamedTuple):
    """One attention call, not yet checked. The tensors are in the caller's layout."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    sinks: Tensor | None
    mask: Tensor | None
    """A 2-D padding mask, or a 4-D mask."""
    positions: Tensor | None
    q_offsets: Offsets | None
    k_offsets: Offsets | None
    layout: Layout
    band: Band
    scale: float | None
    softcap: float | None
    dropout: float
    deterministic: bool
    ring_in_bnsd: bool
    first_key: int | None
    """The padding mask's column for key 0, if the mask may cover more than these keys."""
    settings: Settings
    overlay: Overlay | None = None

    @property
    def has_dense_mask(self) -> bool:
        return self.mask is not None and self.mask.dim() == 4

    def cache_key(self) -> Hashable:
        """All that preparing a call depends on, but for the contents of the mask, the positions and the offsets."""
        q, k, v, bias, sinks, _, _, _, _, *rest = self
        extras = None if bias is None and sinks is None else (_described(bias), _described(sinks))
        return q.shape, k.shape, v.shape, q.dtype, k.dtype, v.dtype, q.device, k.device, v.device, extras, *rest


def _described(x: Tensor | None) -> Hashable:
    return None if x is None else (x.shape, x.dtype, x.device)
