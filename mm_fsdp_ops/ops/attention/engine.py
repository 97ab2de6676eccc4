"""Runs kernel calls, forward and backward."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from mm_fsdp_ops.ops.attention.accumulators import GradientSum, OutputMerge, Overlaps, per_token
from mm_fsdp_ops.ops.attention.kernels.determinism import deterministic_if
from mm_fsdp_ops.ops.attention.kernels.interface import Gradients, Kernel, KernelCall, Partial, Scoring


class Tape(NamedTuple):
    """What a forward pass leaves for its backward, beside its inputs."""

    tensors: list[Tensor]
    """A backward pass may empty this list, to free them early."""
    states: list[Any]
    """The `state` that each kernel call returned."""


class Attention(Protocol):
    """Attention over `[B, S, N, D]` tensors, on one rank or many. It is prepared once and serves every layer."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tape]: ...

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, tape: Tape, scoring: Scoring) -> Gradients: ...


class ForwardPass:
    """The running output and LSE of some queries, as they meet their keys one kernel call at a time."""

    def __init__(self, kernel: Kernel, q: Tensor, value_dim: int, scoring: Scoring, overlaps: Overlaps) -> None:
        """`overlaps` has the queries of all the calls to come."""
        self._kernel, self._q, self._value_dim = kernel, q, value_dim
        self._sinks = scoring.sinks
        self._scoring = scoring if scoring.sinks is None else scoring._replace(sinks=None)
        self._merged = OutputMerge(q, value_dim, overlaps)
        self.states: list[Any] = []

    def run(self, calls: Sequence[KernelCall], k: Tensor, v: Tensor) -> None:
        q = self._q
        for call in calls:
            queries, keys, kernel = call.queries, call.keys, call.kernel or self._kernel
            scoring = self._scoring
            # A sink counts once for each query, so only a call that has all the queries may take it.
            if self._sinks is not None and queries.covers(q) and kernel.has_sinks(q.device):
                scoring, self._sinks = scoring._replace(sinks=self._sinks), None
            out, lse, state = kernel.forward(*_fit(kernel, queries.take(q), keys.take(k), keys.take(v)), call, scoring)
            self.states.append(state)
            self._merged.add(queries, _trimmed(out, self._value_dim), lse)

    def finish(self) -> tuple[Tensor, Tensor]:
        out, lse = self._merged.total()
        if self._sinks is not None:
            total = torch.logaddexp(lse, self._sinks.to(lse.dtype)[:, None])
            out, lse = out.mul_(per_token((lse - total).exp())), total
        return out.to(self._q.dtype), lse


class BackwardPass:
    """Each kernel call differentiates against the merged output and LSE, so their gradients simply add up."""

    def __init__(
        self, kernel: Kernel, dout: Tensor, q: Tensor, tape: Tape, scoring: Scoring, overlaps: Overlaps
    ) -> None:
        self._kernel, self._dout, self._q = kernel, dout, q
        self._out, self._lse = tape.tensors
        self._sinks = scoring.sinks
        self._scoring = scoring._replace(sinks=None)
        self._dq = GradientSum(q, overlaps)
        self._dbias: Tensor | None = None

    def run(
        self, calls: Sequence[KernelCall], states: Iterator[Any], k: Tensor, v: Tensor, dk: GradientSum, dv: GradientSum
    ) -> None:
        """Add these calls' gradients to dq, `dk` and `dv`. With no dropout, `states` may be empty."""
        for call in calls:
            queries, keys, kernel = call.queries, call.keys, call.kernel or self._kernel
            operands = _fit(kernel, queries.take(self._q), keys.take(k), keys.take(v))
            dout, out = (_padded(queries.take(x), operands[2].shape[3]) for x in (self._dout, self._out))
            merged = Partial(out, queries.take(self._lse, 2), next(states, None))
            grads = kernel.backward(dout, *operands, merged, call, self._scoring)
            self._dq.add(queries, _trimmed(grads.query, k.shape[3]))
            with deterministic_if(self._scoring.deterministic and keys.may_repeat):
                dk.add(keys, _trimmed(grads.key, k.shape[3]))
                dv.add(keys, _trimmed(grads.value, v.shape[3]))
            self._dbias = grads.bias  # Attention with a bias is always one kernel call.

    def finish(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The gradients of q, the bias and the sinks."""
        dq = self._dq.total()
        return (dq, self._dbias, None if self._sinks is None else self._dsinks(self._sinks, dq))

    def _dsinks(self, sinks: Tensor, dq: Tensor) -> Tensor:
        lse = self._lse
        dout = self._dout.float() if self._dout.dtype == torch.float16 else self._dout  # Its products could overflow.
        terms = (sinks.to(lse.dtype)[:, None] - lse).exp() * (dout * self._out).sum(-1, dtype=lse.dtype).mT
        # A padded query passes nothing on, even if it holds a NaN. The kernel has then given it a zero gradient.
        return -terms.masked_fill(terms.isnan() & (dq[..., 0].mT == 0), 0).sum((0, 2)).to(sinks.dtype)


class LocalAttention:
    def __init__(
        self, kernel: Kernel, calls: Sequence[KernelCall], q_len: int, k_len: int, direct: bool = False
    ) -> None:
        """`direct` says that one kernel call takes q, k and v as they are, with nothing to select, pad or merge."""
        self._kernel, self._calls, self._direct = kernel, calls, direct
        self._queries = Overlaps([call.queries for call in calls], q_len)
        self._keys = Overlaps([call.keys for call in calls], k_len)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tape]:
        if self._direct and scoring.sinks is None:
            out, lse, state = self._kernel.forward(q, k, v, self._calls[0], scoring)
            return out, Tape([out, lse], [state])
        running = ForwardPass(self._kernel, q, v.shape[3], scoring, self._queries)
        running.run(self._calls, k, v)
        out, lse = running.finish()
        return out, Tape([out, lse], running.states)

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, tape: Tape, scoring: Scoring) -> Gradients:
        running = BackwardPass(self._kernel, dout, q, tape, scoring, self._queries)
        dk, dv = GradientSum(k, self._keys), GradientSum(v, self._keys)
        running.run(self._calls, iter(tape.states), k, v, dk, dv)
        dq, dbias, dsinks = running.finish()
        return Gradients(dq, dk.total(), dv.total(), dbias, dsinks)


class Flattened:
    """Presents a batch of several rows to `inner` as one long row."""

    def __init__(self, inner: Attention) -> None:
        self._inner = inner

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tape]:
        out, tape = self._inner.forward(_one_row(q), _one_row(k), _one_row(v), scoring)
        return out[0].unflatten(0, q.shape[:2]), tape

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, tape: Tape, scoring: Scoring) -> Gradients:
        dq, dk, dv, *rest = self._inner.backward(_one_row(dout), _one_row(q), _one_row(k), _one_row(v), tape, scoring)
        return Gradients(dq.reshape(q.shape), dk.reshape(k.shape), dv.reshape(v.shape), *rest)


def _one_row(x: Tensor) -> Tensor:
    return x.flatten(0, 1)[None]


def _fit(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Zero channels change no score and no output, so any kernel can take a narrower V or an odd head size."""
    head_dim, value_dim = kernel.head_dims(q.shape[3], v.shape[3])
    return _padded(q, head_dim), _padded(k, head_dim), _padded(v, value_dim)


def _padded(x: Tensor, size: int) -> Tensor:
    return x if x.shape[3] == size else pad(x, (0, size - x.shape[3]))


def _trimmed(x: Tensor, size: int) -> Tensor:
    return x if x.shape[3] == size else x[..., :size]
