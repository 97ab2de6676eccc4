"""The layouts in which callers pass tensors."""

from __future__ import annotations

import enum

from mm_fsdp_ops.core.errors import InputError


class Layout(str, enum.Enum):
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
