"""The routing table, and the record of the routes taken."""

from __future__ import annotations

from collections.abc import Iterator, MutableSequence
from contextlib import contextmanager
from dataclasses import dataclass

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.ops.attention.arguments import Layout
from mm_fsdp_ops.ops.attention.kernels.interface import Kernel, KernelLayout

BNSD, BSND, SBH, TND = KernelLayout.BNSD, KernelLayout.BSND, KernelLayout.SBH, KernelLayout.TND

# fmt: off
TABLE = {
    # input       packed   alone, Ulysses   ring   ring_in_bnsd
    (Layout.NTD,  False): (BNSD,            SBH,   BNSD),
    (Layout.TND,  False): (BNSD,            SBH,   BNSD),
    (Layout.NTD,  True):  (TND,             TND,   TND),
    (Layout.TND,  True):  (TND,             TND,   TND),
    (Layout.BSND, False): (BSND,            SBH,   BNSD),
    (Layout.BNSD, False): (BNSD,            SBH,   BNSD),
}
# fmt: on


def choose_layout(
    layout: Layout, kernel: Kernel, *, packed: bool, padded: bool = False, ring: bool = False, in_bnsd: bool = False
) -> tuple[KernelLayout, str]:
    """Return the kernel's layout and the reason for it."""
    if (layout, packed) not in TABLE:
        raise InputError(
            f"input_layout={layout.value!r} holds one document in each row, but a row has several. "
            "Pass packed rows as '1NTD' (heads first) or '1TND' (tokens first)."
        )
    chosen = TND if padded else TABLE[layout, packed][ring + (ring and in_bnsd)]
    if chosen is not TND:
        return kernel.dense_layout or chosen, "one document in each row"
    reason = "several documents in a row" if packed else "padded keys are left out"
    return TND, reason + "; ring_in_bnsd has no effect on packed input" * in_bnsd


@dataclass(frozen=True)
class Route:
    """How one attention call ran."""

    backend: str
    """The backend that computed it, which is `torch` for the fallback."""
    kernel_layout: str
    reason: str
    kernel: str
    fallback: bool = False
    """Whether the blockwise fallback ran in place of a fused kernel. The reason says why."""
    parallel: str = "local"
    """`local`, `ulysses`, `ring` or `hybrid`."""
    bytes_sent: int = 0
    """What this rank sends to others in the forward pass."""
    backward_bytes_sent: int = 0
    """What it sends in the backward pass, if there is one."""

    @classmethod
    def of(cls, kernel: Kernel, layout: KernelLayout, reason: str, gap: str | None) -> Route:
        reason = f"{reason}; fallback because {gap}" if gap else reason
        return cls(kernel.backend, layout.value, reason, kernel.name, fallback=gap is not None)


# Not a context variable: on an accelerator, recomputation under checkpointing runs in another thread.
_recorders: dict[int, MutableSequence[Route]] = {}


@contextmanager
def record_routes() -> Iterator[list[Route]]:
    """Yield a list that gains one `Route` each time attention runs forward, recomputation included."""
    routes: list[Route] = []
    with recording(routes):
        yield routes


@contextmanager
def recording(routes: MutableSequence[Route]) -> Iterator[None]:
    _recorders[id(routes)] = routes
    try:
        yield
    finally:
        del _recorders[id(routes)]


def record(route: Route) -> None:
    for routes in tuple(_recorders.values()):
        routes.append(route)
