"""Chooses the kernel and its layout, and keeps a record of the routes taken."""

from __future__ import annotations

from collections.abc import Iterator, MutableSequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.core.log import warn_once
from mm_fsdp_ops.core.settings import Settings
from mm_fsdp_ops.ops.attention import OPERATOR
from mm_fsdp_ops.ops.attention.arguments import Layout
from mm_fsdp_ops.ops.attention.kernels.blockwise import Blockwise
from mm_fsdp_ops.ops.attention.kernels.interface import AttentionSpec, Kernel, KernelLayout

BNSD, BSND, SBH, TND = KernelLayout.BNSD, KernelLayout.BSND, KernelLayout.SBH, KernelLayout.TND

FALLBACK = Blockwise()


class Row(NamedTuple):
    """The kernel layouts for one kind of input."""

    no_ring: KernelLayout
    """On one rank, or under Ulysses alone."""
    ring: KernelLayout
    ring_in_bnsd: KernelLayout


# fmt: off
TABLE = {
    # input       packed      no ring  ring   ring_in_bnsd
    (Layout.NTD,  False): Row(BNSD,    SBH,   BNSD),
    (Layout.TND,  False): Row(BNSD,    SBH,   BNSD),
    (Layout.NTD,  True):  Row(TND,     TND,   TND),
    (Layout.TND,  True):  Row(TND,     TND,   TND),
    (Layout.BSND, False): Row(BSND,    SBH,   BNSD),
    (Layout.BNSD, False): Row(BNSD,    SBH,   BNSD),
}
# fmt: on


def choose_kernel(settings: Settings, spec: AttentionSpec, unfused: str | None = None) -> tuple[Kernel, str | None]:
    """Return the first kernel that can run such a call, or else the fallback and the reason for it.

    `unfused` names a feature of the call that no fused kernel takes.
    """
    gaps = []
    for kernel in OPERATOR.kernels_for(settings.backend, spec.device.type):
        gap = kernel.gap(spec) or unfused
        if gap is None:
            return kernel, None
        gaps.append(f"{kernel.name} does not support {gap}")
    reason = "; ".join(gaps) or f"there is no fused kernel for {spec.device.type} tensors"
    if settings.strict:
        raise UnsupportedError(f"{reason}. Pass strict=False to run the exact, slower fallback.")
    warn_once(f"Attention runs on the exact, slower blockwise fallback: {reason}.")
    return FALLBACK, reason


def choose_layout(
    layout: Layout, kernel: Kernel, *, packed: bool, padded: bool = False, ring: bool = False, in_bnsd: bool = False
) -> tuple[KernelLayout, str]:
    """Return the kernel's layout and the reason for it."""
    if (layout, packed) not in TABLE:
        raise InputError(
            f"input_layout={layout.value!r} holds one document in each row, but a row has several. "
            "Pass packed rows as '1NTD' (heads first) or '1TND' (tokens first)."
        )
    row = TABLE[layout, packed]
    chosen = TND if padded else row.no_ring if not ring else row.ring_in_bnsd if in_bnsd else row.ring
    if chosen is not TND:
        return kernel.dense_layout or chosen, "one document in each row"
    reason = "several documents in a row" if packed else "padded keys are left out"
    return TND, reason + "; ring_in_bnsd has no effect on packed input" * in_bnsd


@dataclass(frozen=True)
class Route:
    """How one attention call ran. `record_routes` collects these.

    Attributes:
        backend: The backend that computed it, which is `torch` for the fallback.
        kernel_layout: `BNSD`, `BSND`, `SBH` or `TND`: the layout in which the kernel took the tensors.
        reason: Why it took that layout and, if it fell back, why it did.
        kernel: The kernel's name, such as `npu_fusion_attention`.
        fallback: Whether the blockwise fallback ran in place of a fused kernel.
        parallel: `local`, `ulysses`, `ring` or `hybrid`.
        bytes_sent: What this rank sends to others in the forward pass.
        backward_bytes_sent: What it sends in the backward pass, if there is one.
    """

    backend: str
    kernel_layout: str
    reason: str
    kernel: str
    fallback: bool = False
    parallel: str = "local"
    bytes_sent: int = 0
    backward_bytes_sent: int = 0

    @classmethod
    def of(cls, kernel: Kernel, layout: KernelLayout, reason: str, gap: str | None) -> Route:
        reason = f"{reason}; fallback because {gap}" if gap else reason
        return cls(kernel.backend, layout.value, reason, kernel.name, fallback=gap is not None)


# Not a context variable: on an accelerator, recomputation under checkpointing runs in another thread.
recorders: dict[int, MutableSequence[Route]] = {}
_is_trial = ContextVar("mm_fsdp_ops.is_trial", default=False)


@contextmanager
def record_routes() -> Iterator[list[Route]]:
    """Record how attention runs inside a `with` block, in any thread of this process. Blocks may be nested.

    Returns:
        A context manager that yields a list. The list gains one `Route` each time attention runs forward, which
        includes a recomputation under checkpointing. No other operator adds to it.
    """
    routes: list[Route] = []
    with recording(routes):
        yield routes


@contextmanager
def recording(routes: MutableSequence[Route]) -> Iterator[None]:
    recorders[id(routes)] = routes
    try:
        yield
    finally:
        del recorders[id(routes)]


@contextmanager
def unrecorded() -> Iterator[None]:
    """For the package's own trial runs, which are no calls of the user's."""
    token = _is_trial.set(True)
    try:
        yield
    finally:
        _is_trial.reset(token)


def record(route: Route) -> None:
    for routes in () if _is_trial.get() else tuple(recorders.values()):
        routes.append(route)
