"""The classic context-parallel schemes, as peers to measure against.

They run on this package's kernels and merge, so that only placement and traffic differ. Like the libraries that they
stand for, they need every document to be a multiple of twice the ranks.
"""

import itertools
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from mm_fsdp_ops.core import settings
from mm_fsdp_ops.distributed.collectives import all_to_all, reduce_scatter
from mm_fsdp_ops.distributed.link import Link, Parcel
from mm_fsdp_ops.ops.attention.accumulators import GradientSum, Overlaps
from mm_fsdp_ops.ops.attention.arguments import Layout
from mm_fsdp_ops.ops.attention.blocks import calls_for
from mm_fsdp_ops.ops.attention.context.ring_schedule import blocks_of
from mm_fsdp_ops.ops.attention.engine import BackwardPass, ForwardPass, Tape
from mm_fsdp_ops.ops.attention.kernels.interface import CAUSAL, Kernel, KernelLayout, Scoring
from mm_fsdp_ops.ops.attention.races.single import Attend, kernel_for
from mm_fsdp_ops.ops.attention.routing import choose_layout
from mm_fsdp_ops.ops.race import Contender
from mm_fsdp_ops.ops.workloads import Workload
from mm_fsdp_ops.sequence.plan import Piece, Plan


def zigzag_plan(lengths: Sequence[int], ranks: int) -> Plan:
    """Each document in `2 * ranks` chunks, of which rank `r` holds chunks `r` and `2 * ranks - 1 - r`."""
    chunks = 2 * ranks

    def pieces(rank: int) -> tuple[Piece, ...]:
        every = (
            Piece(document, length * chunk // chunks, length * (chunk + 1) // chunks)
            for document, length in enumerate(lengths)
            for chunk in (rank, chunks - 1 - rank)
        )
        return tuple(piece for piece in every if piece.start < piece.stop)

    return Plan(tuple(lengths), tuple(map(pieces, range(ranks))), 1, True)


def ring_kernel(workload: Workload) -> tuple[Kernel, KernelLayout, Scoring]:
    kernel = kernel_for(workload, settings.active or settings.DEFAULTS)
    layout, _ = choose_layout(Layout.TND, kernel, packed=len(workload.lengths) > 1, ring=True)
    return kernel, layout, Scoring(workload.heads.dim**-0.5)


class Zigzag:
    """Zigzag placement inside every document, with keys passed round the ring or gathered."""

    def __init__(self, workload: Workload, plan: Plan, rank: int, link: Link) -> None:
        self._rank, self._ranks, self._link = rank, plan.ring_size, link
        self._kernel, layout, self._scoring = ring_kernel(workload)
        self._owners = [(self._rank - shift) % self._ranks for shift in range(self._ranks)]
        self._calls = [calls_for(blocks_of(plan, self._rank, x, CAUSAL), CAUSAL, layout) for x in self._owners]
        self._held = [plan.ring_tokens[owner] for owner in self._owners]
        self._queries = Overlaps([call.queries for calls in self._calls for call in calls], self._held[0])
        self._keys = [Overlaps([x.keys for x in calls], n) for calls, n in zip(self._calls, self._held, strict=True)]
        self._tokens = plan.token_indices(self._rank).to(workload.device)
        self._q, k, v, self._dout = (x[:, self._tokens] for x in workload.tensors)
        self._kv = torch.stack([k, v])

    def ring(self) -> Contender:
        return Contender(self._run_ring, self._tokens, (3 * self._ranks - 2) * self._kv.nbytes)

    def all_gather(self) -> Contender:
        return Contender(self._run_all_gather, self._tokens, 3 * (self._ranks - 1) * self._kv.nbytes)

    def _run_ring(self) -> list[Tensor]:
        forward = ForwardPass(self._kernel, self._q, self._kv.shape[-1], self._scoring, self._queries)
        kv, self._posts = self._kv, itertools.count()
        for stage, calls in enumerate(self._calls, 1):
            arriving = self._pass_on(kv, stage) if stage < self._ranks else None
            forward.run(calls, *kv)
            kv = arriving() if arriving else kv
        out, backward = self._turn(forward)
        kv, earlier = self._kv, None
        for stage in range(self._ranks):
            arriving = self._pass_on(kv, stage + 1) if stage < self._ranks - 1 else None
            grads = self._differentiate(backward, stage, kv)
            kv = arriving() if arriving else kv
            earlier = self._pass_on(grads + earlier() if earlier else grads, (stage + 1) % self._ranks)
        assert earlier is not None
        return self._results(out, backward, earlier())

    def _pass_on(self, x: Tensor, stage: int) -> Callable[[], Tensor]:
        """Send `x` to the next rank. The result waits for the previous rank's, which is for this stage's keys."""
        received = x.new_empty(2, 1, self._held[stage], *x.shape[3:])
        after, before = (self._rank + 1) % self._ranks, (self._rank - 1) % self._ranks
        wait = self._link.post(next(self._posts), [Parcel(after, 0, [x])], [Parcel(before, 0, [received])])

        def arrival() -> Tensor:
            wait()
            return received

        return arrival

    def _run_all_gather(self) -> list[Tensor]:
        forward = ForwardPass(self._kernel, self._q, self._kv.shape[-1], self._scoring, self._queries)
        for calls, kv in zip(self._calls, self._gathered(), strict=True):
            forward.run(calls, *kv)
        out, backward = self._turn(forward)
        grads = {
            x: self._differentiate(backward, i, kv)
            for i, (x, kv) in enumerate(zip(self._owners, self._gathered(), strict=True))
        }
        in_order = torch.cat([grads[owner] for owner in range(self._ranks)])
        reduce_scatter(mine := torch.empty_like(self._kv), in_order)
        return self._results(out, backward, mine)

    def _gathered(self) -> list[Tensor]:
        dist.all_gather(parts := [torch.empty_like(self._kv) for _ in self._owners], self._kv)
        return [parts[owner] for owner in self._owners]

    def _turn(self, forward: ForwardPass) -> tuple[Tensor, BackwardPass]:
        out, lse = forward.finish()
        self._states = iter(forward.states)
        return out, BackwardPass(self._kernel, self._dout, self._q, Tape([out, lse], []), self._scoring, self._queries)

    def _differentiate(self, backward: BackwardPass, stage: int, kv: Tensor) -> Tensor:
        k, v = kv
        dk, dv = (GradientSum(x, self._keys[stage]) for x in kv)
        backward.run(self._calls[stage], self._states, k, v, dk, dv)
        return torch.stack([dk.total(), dv.total()])

    def _results(self, out: Tensor, backward: BackwardPass, dkv: Tensor) -> list[Tensor]:
        return [out, backward.finish()[0], *dkv]


def ulysses(workload: Workload, kernel: Attend) -> Contender | str:
    """Four all-to-alls round the bare kernel, with KV heads repeated up to the number of ranks."""
    rank, ranks, heads = dist.get_rank(), dist.get_world_size(), workload.heads
    if heads.query % ranks or (heads.kv % ranks and ranks % heads.kv):
        return f"{heads} heads do not divide among {ranks} ranks"
    share, ones, world = sum(workload.lengths) // ranks, [1] * ranks, dist.distributed_c10d._get_default_group()

    def to_heads(x: Tensor) -> Tensor:
        x = x if x.shape[2] >= ranks else x.repeat_interleave(ranks // x.shape[2], 2)
        return all_to_all(x[0].unflatten(1, (ranks, -1)).transpose(0, 1), ones, ones, world).flatten(0, 1)[None]

    def attend(*qkv: Tensor) -> Tensor:
        out = kernel(*map(to_heads, qkv))[0].unflatten(0, (ranks, share))
        return all_to_all(out, ones, ones, world).transpose(0, 1).flatten(1, 2)[None]

    sent = 4 * share * (heads.query + max(heads.kv, ranks)) * heads.dim * workload.dtype.itemsize * (ranks - 1) // ranks
    return Contender.of(attend, workload.tensors, slice(rank * share, (rank + 1) * share))._replace(bytes_sent=sent)
