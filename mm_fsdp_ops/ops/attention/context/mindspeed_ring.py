"""MindSpeed's `ringattn_context_parallel` as an opt-in ring, for the cases that it computes correctly."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.ops.attention.context.ring_schedule import Placement
from mm_fsdp_ops.ops.attention.engine import Tape
from mm_fsdp_ops.ops.attention.kernels.interface import CAUSAL, Gradients, Kernel, Options
from mm_fsdp_ops.ops.attention.validation import Request, Sizes
from mm_fsdp_ops.sequence.plan import Piece

if TYPE_CHECKING:
    from mm_fsdp_ops.ops.attention.context.ulysses import Heads

# Never mindspeed.megatron_adaptor: importing that patches torch for the whole process.
MODULE = "mindspeed.core.context_parallel.ring_context_parallel.ring_context_parallel"


def load_mindspeed_ring() -> Callable[..., Tensor]:
    try:
        return importlib.import_module(MODULE).ringattn_context_parallel
    except (ImportError, AttributeError, OSError, RuntimeError) as error:
        raise UnsupportedError(
            f"ring_engine='mindspeed' cannot import MindSpeed's ring: {error}. Install MindSpeed 2.1 or later from its "
            "repository, with Megatron-LM and torch_npu (the package index has only a placeholder), or use "
            "ring_engine='native'."
        ) from error


class MindSpeedRing:
    def __init__(
        self,
        request: Request,
        sizes: Sizes,
        placement: Placement,
        heads: list[Heads],
        kernel: Kernel,
        group: dist.ProcessGroup,
        sinks: bool,
    ) -> None:
        if lacks := next(_gaps(request, sizes, placement, heads, kernel, sinks), None):
            raise UnsupportedError(f"MindSpeed's ring cannot compute {lacks}. Use ring_engine='native'.")
        self._ring = functools.partial(
            load_mindspeed_ring(),
            cp_para={
                "causal": request.band == CAUSAL,
                "cp_group": group,
                "cp_size": group.size(),
                "rank": group.rank(),
                "cp_global_ranks": dist.get_process_group_ranks(group),
                "megatron_cp_in_bnsd": request.ring_in_bnsd,
            },
        )

    def forward(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tape]:
        """MindSpeed's backward is reachable only through autograd, so the tape holds a small graph."""
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        # The hooks hide that graph from activation checkpointing, which would recompute a layer to enter it.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
            sbh = (x.transpose(0, 1).flatten(2).contiguous() for x in leaves)
            out = self._ring(*sbh, q.shape[2], softmax_scale=options.scale, dropout_p=options.dropout)
            out = out.reshape(q.shape[1], len(q), q.shape[2], -1).transpose(0, 1)
        return out.detach(), Tape([], [out, leaves])

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, tape: Tape, options: Options) -> Gradients:
        out, leaves = tape.states
        return Gradients(*torch.autograd.grad(out, leaves, dout.contiguous()))


def _gaps(
    request: Request, sizes: Sizes, placement: Placement, heads: list[Heads], kernel: Kernel, sinks: bool
) -> Iterator[str]:
    ranks = len(placement.queries)
    held: set[Any] = {sum(run.length for runs in holding.values() for run in runs) for holding in placement.queries}
    chunk, group = max(held) // 2, sizes.heads // sizes.kv_heads
    edges = [(r * chunk, (r + 1) * chunk, (2 * ranks - r - 1) * chunk, (2 * ranks - r) * chunk) for r in range(ranks)]
    zigzag = Placement.of_pieces([[Piece(0, a, b), Piece(0, c, d)] for a, b, c, d in edges], packed=False)
    lacking = {
        "packed or padded rows": placement.packed or placement.padded,
        "sliding windows": request.band.windowed,
        "sinks": sinks,
        # There it drops the seed that its backward needs.
        "causal dropout under ring_in_bnsd": request.dropout and request.ring_in_bnsd and request.band == CAUSAL,
        "softcap": request.softcap,
        "values of another head size": sizes.head_dim != sizes.value_dim,
        "ranks of unequal length": len(held) > 1,
        f"a causal row that is not in {2 * ranks} equal zigzag chunks": request.band == CAUSAL and placement != zigzag,
        "a Ulysses cut through a group of heads": any(
            len(x.kv) > 1 and len(x.query) != len(x.kv) * group for x in heads
        ),
        f"on the {kernel.backend} backend": not kernel.backend.startswith("npu"),
    }
    return (what for what, lacks in lacking.items() if lacks)
