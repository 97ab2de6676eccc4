"""Runs kernel calls, and merges their results in fp32."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from mm_fsdp_ops.ops.attention.kernels.interface import (
    Gradients,
    Kernel,
    KernelCall,
    Partial,
    Scoring,
    accumulator_dtype,
)
from mm_fsdp_ops.sequence.selection import Selection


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

    def __init__(self, kernel: Kernel, q: Tensor, value_dim: int, scoring: Scoring) -> None:
        self._kernel, self._q, self._value_dim = kernel, q, value_dim
        self._sinks = scoring.sinks
        self._scoring = scoring if scoring.sinks is None else scoring._replace(sinks=None)
        self._merged: tuple[Tensor, Tensor] | None = None
        self.states: list[Any] = []

    def run(self, calls: Sequence[KernelCall], k: Tensor, v: Tensor) -> None:
        kernel, q = self._kernel, self._q
        for call in calls:
            queries, keys = call.queries, call.keys
            scoring = self._scoring
            # A sink counts once for each query, so only a call that has all the queries may take it.
            if self._sinks is not None and queries.covers(q) and kernel.has_sinks(q.device):
                scoring, self._sinks = scoring._replace(sinks=self._sinks), None
            out, lse, state = kernel.forward(*_fit(kernel, queries.take(q), keys.take(k), keys.take(v)), call, scoring)
            self.states.append(state)
            self._merge(queries, _trimmed(out, self._value_dim), lse)

    def finish(self) -> tuple[Tensor, Tensor]:
        """A query that met no key has output 0 and LSE -inf."""
        out, lse = self._merged or self._blank()
        if self._sinks is not None:
            total = torch.logaddexp(lse, self._sinks.to(lse.dtype)[:, None])
            out, lse = out * _per_token((lse - total).exp()), total
        return out if out.dtype == self._q.dtype else out.to(self._q.dtype), lse

    def _merge(self, queries: Selection, out: Tensor, lse: Tensor) -> None:
        if self._merged is None and queries.covers(self._q):
            self._merged = out, lse
            return
        if self._merged is None:
            self._merged = self._blank()
        else:
            self._merged = self._merged[0].to(lse.dtype), self._merged[1]
            total = torch.logaddexp(queries.take(self._merged[1], 2), lse)
            out = torch.lerp(queries.take(self._merged[0]), out.to(lse.dtype), _per_token((lse - total).exp()))
            lse = total
        queries.put(self._merged[0], out)
        queries.put(self._merged[1], lse, 2)

    def _blank(self) -> tuple[Tensor, Tensor]:
        q = self._q
        batch, tokens, heads, _ = q.shape
        lse = q.new_full((batch, heads, tokens), -torch.inf, dtype=accumulator_dtype(q.dtype))
        return q.new_zeros(batch, tokens, heads, self._value_dim), lse


class GradientSum:
    """Adds up gradients in fp32. A lone term that covers the whole tensor passes through with no copy."""

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self._sum: Tensor | None = None

    def add(self, tokens: Selection, term: Tensor) -> None:
        if self._sum is None and tokens.covers(self._like):
            self._sum = term
            return
        dtype = accumulator_dtype(term.dtype)
        self._sum = term.new_zeros(self._like.shape, dtype=dtype) if self._sum is None else self._sum.to(dtype)
        tokens.add(self._sum, term)

    def total(self) -> Tensor:
        return torch.zeros_like(self._like) if self._sum is None else self._sum.to(self._like.dtype)


class BackwardPass:
    """Each kernel call differentiates against the merged output and LSE, so their gradients simply add up."""

    def __init__(self, kernel: Kernel, dout: Tensor, q: Tensor, tape: Tape, scoring: Scoring) -> None:
        self._kernel, self._dout, self._q = kernel, dout, q
        self._out, self._lse = tape.tensors
        self._sinks = scoring.sinks
        self._scoring = scoring._replace(sinks=None)
        self._dq = GradientSum(q)
        self._dbias: Tensor | None = None

    def run(
        self, calls: Sequence[KernelCall], states: Iterator[Any], k: Tensor, v: Tensor, dk: GradientSum, dv: GradientSum
    ) -> None:
        """Add these calls' gradients to dq, `dk` and `dv`. With no dropout, `states` may be empty."""
        for call in calls:
            queries, keys = call.queries, call.keys
            operands = _fit(self._kernel, queries.take(self._q), keys.take(k), keys.take(v))
            dout, out = (_padded(queries.take(x), operands[2].shape[3]) for x in (self._dout, self._out))
            merged = Partial(out, queries.take(self._lse, 2), next(states, None))
            grads = self._kernel.backward(dout, *operands, merged, call, self._scoring)
            self._dq.add(queries, _trimmed(grads.query, k.shape[3]))
            dk.add(keys, _trimmed(grads.key, k.shape[3]))
            dv.add(keys, _trimmed(grads.value, v.shape[3]))
            self._dbias = grads.bias  # Attention with a bias is always one kernel call.

    def query_gradient(self) -> Tensor:
        return self._dq.total()

    def finish(self, dk: GradientSum, dv: GradientSum) -> Gradients:
        dsinks = None
        if self._sinks is not None:
            lse = self._lse
            delta = (self._dout.to(lse.dtype) * self._out).sum(-1).mT
            terms = (self._sinks.to(lse.dtype)[:, None] - lse).exp() * delta
            # A padded query passes nothing on, even if it holds a NaN.
            dsinks = -terms.masked_fill((self._dout == 0).all(-1).mT, 0).sum((0, 2)).to(self._sinks.dtype)
        return Gradients(self.query_gradient(), dk.total(), dv.total(), self._dbias, dsinks)


class LocalAttention:
    def __init__(self, kernel: Kernel, calls: Sequence[KernelCall], direct: bool = False) -> None:
        """`direct` says that one kernel call takes q, k and v as they are, with nothing to select, pad or merge."""
        self._kernel, self._calls, self._direct = kernel, calls, direct

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tape]:
        if self._direct and scoring.sinks is None:
            out, lse, state = self._kernel.forward(q, k, v, self._calls[0], scoring)
            return out, Tape([out, lse], [state])
        running = ForwardPass(self._kernel, q, v.shape[3], scoring)
        running.run(self._calls, k, v)
        out, lse = running.finish()
        return out, Tape([out, lse], running.states)

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, tape: Tape, scoring: Scoring) -> Gradients:
        running = BackwardPass(self._kernel, dout, q, tape, scoring)
        dk, dv = GradientSum(k), GradientSum(v)
        running.run(self._calls, iter(tape.states), k, v, dk, dv)
        return running.finish(dk, dv)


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


def _per_token(x: Tensor) -> Tensor:
    """`[B, N, S]` to `[B, S, N, 1]`."""
    return x.mT[..., None]


def _fit(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Zero channels change no score and no output, so any kernel can take a narrower V or an odd head size."""
    head_dim, value_dim = kernel.head_dims(q.shape[3], v.shape[3])
    return _padded(q, head_dim), _padded(k, head_dim), _padded(v, value_dim)


def _padded(x: Tensor, size: int) -> Tensor:
    return x if x.shape[3] == size else pad(x, (0, size - x.shape[3]))


def _trimmed(x: Tensor, size: int) -> Tensor:
    return x if x.shape[3] == size else x[..., :size]
