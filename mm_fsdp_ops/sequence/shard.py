"""One rank's part of a planned batch. It travels in the model's keywords, so several batches can be in flight."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.distributed.meshes import ParallelState
from mm_fsdp_ops.ops.attention.context.compose import checked_shard, sharded_job
from mm_fsdp_ops.ops.attention.context.ring_schedule import Placement
from mm_fsdp_ops.ops.attention.engine import Attention, Tape
from mm_fsdp_ops.ops.attention.kernels.interface import Gradients, Options
from mm_fsdp_ops.ops.attention.prepare import Inputs, Job, cached
from mm_fsdp_ops.ops.attention.validation import Request
from mm_fsdp_ops.sequence.plan import Plan


class Shard:
    """A plain class, since FSDP2 rebuilds dataclasses and tuples on their way into a layer."""

    def __init__(
        self, plan: Plan, state: ParallelState, shape: tuple[int, int], kept: Tensor, holes: bool, positions: range
    ) -> None:
        self.plan, self.state = plan, state
        self.shape = shape
        """The rows and columns of the whole batch."""
        self.kept = kept
        """For each token of the plan, its index in the flattened batch. Padding is not planned."""
        self.holes = holes
        """Whether padding was taken from inside a document."""
        self.positions = positions
        """From the lowest position in the whole batch to the highest."""
        self.count = plan.token_counts[state.cp_rank]
        """Real tokens. A rank with none runs one filler token, which nothing reads."""
        self.input_ids: Tensor | None = None
        self.media: dict[str, Any] = {}
        """The whole batch's tokens and image inputs. They stay where they are; a tower moves only its own share."""
        self.memo: dict[Hashable, Any] = {}

    def __repr__(self) -> str:
        return f"Shard({self.count} of {len(self.kept)} tokens, rank {self.state.cp_rank} of {self.state.cp_size})"

    def tokens_of(self, rank: int) -> Tensor:
        """Indices into the flattened batch, for a rank of the plan."""
        return self.kept[self.plan.token_indices(rank)]

    @functools.cached_property
    def _placement(self) -> Placement:
        return Placement.of_pieces(self.plan.pieces, packed=len(self.plan.lengths) > 1)

    def job(self, request: Request, inputs: Inputs) -> Job:
        dense_mask = inputs.mask is not None and inputs.mask.dim() == 4
        return cached(self.memo, (request, inputs.signature(), dense_mask), lambda: self._build(request, inputs))

    def _build(self, request: Request, inputs: Inputs) -> Job:
        sizes = checked_shard(request, inputs)
        if (sizes.batch, sizes.q_len) != (1, max(self.count, 1)):
            raise InputError(
                f"Attention got {sizes.batch} x {sizes.q_len} tokens, but the shard is 1 x {max(self.count, 1)}. "
                "Pass shard_batch's result to the model unchanged; a model that adds tokens cannot be sharded."
            )
        if self.holes and request.band.windowed:
            raise UnsupportedError(
                "The attention mask hides tokens inside a document, and sharding removes them, which would change "
                "what a sliding window reaches. Pad at the ends of a row only."
            )
        first = self.state.cp_rank - self.state.ulysses_group.rank()
        tokens = self.plan.token_counts[first : first + self.state.ulysses_size]
        job = sharded_job(request, inputs, sizes, self._placement, tokens, self.state)
        return job if self.count else job._replace(attention=_WithoutFiller(job.attention))


class _WithoutFiller:
    """A rank with no tokens still takes part in Ulysses' exchanges."""

    def __init__(self, inner: Attention) -> None:
        self._inner = inner

    def forward(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tape]:
        out, tape = self._inner.forward(q[:, :0], k[:, :0], v[:, :0], options)
        return _one_token(out), tape

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, tape: Tape, options: Options) -> Gradients:
        grads = self._inner.backward(dout[:, :0], q[:, :0], k[:, :0], v[:, :0], tape, options)
        return Gradients(_one_token(grads.query), _one_token(grads.key), _one_token(grads.value), sinks=grads.sinks)


def _one_token(empty: Tensor) -> Tensor:
    return empty.new_zeros(1, 1, *empty.shape[2:])
