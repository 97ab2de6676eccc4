"""Runs steps on a kernel, and merges their results in fp32."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from mm_fsdp_ops.ops.attention.kernel_calls import Step, Tokens
from mm_fsdp_ops.ops.attention.kernels.interface import Gradients, Kernel, Options, Partial, accumulator_dtype


class Tape(NamedTuple):
    """What a forward pass leaves for its backward, beside its inputs."""

    tensors: list[Tensor]
    """A backward pass may empty this list, to free them early."""
    states: list[Any]
    """The kernel's, one for each step."""


class Attention(Protocol):
    """Attention over `[B, S, N, D]` tensors, on one rank or many. It is prepared once and serves every layer."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tape]: ...

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, tape: Tape, options: Options) -> Gradients: ...


class ForwardPass:
    """The running output and LSE of some queries, as they meet their keys step by step."""

    def __init__(self, kernel: Kernel, q: Tensor, value_dim: int, options: Options) -> None:
        self._kernel, self._q, self._value_dim = kernel, q, value_dim
        self._sinks = options.sinks
        self._options = options if options.sinks is None else options._replace(sinks=None)
        self._merged: tuple[Tensor, Tensor] | None = None
        self.states: list[Any] = []

    def run(self, steps: Sequence[Step], k: Tensor, v: Tensor) -> None:
        kernel, q = self._kernel, self._q
        for queries, keys, call in steps:
            options = self._options
            # A sink counts once for each query, so only a call that has all the queries may take it.
            if self._sinks is not None and queries.covers(q) and kernel.has_sinks(q.device):
                options, self._sinks = options._replace(sinks=self._sinks), None
            out, lse, state = kernel.forward(*_fit(kernel, queries.take(q), keys.take(k), keys.take(v)), call, options)
            self.states.append(state)
            self._merge(queries, _trimmed(out, self._value_dim), lse)

    def finish(self) -> tuple[Tensor, Tensor]:
        """A query that met no key has output 0 and LSE -inf."""
        out, lse = self._merged or self._blank()
        if self._sinks is not None:
            total = torch.logaddexp(lse, self._sinks.to(lse.dtype)[:, None])
            out, lse = out * _per_token((lse - total).exp()), total
        return out if out.dtype == self._q.dtype else out.to(self._q.dtype), lse

    def _merge(self, queries: Tokens, out: Tensor, lse: Tensor) -> None:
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

    def add(self, tokens: Tokens, term: Tensor) -> None:
        if self._sum is None and tokens.covers(self._like):
            self._sum = term
            return
        dtype = accumulator_dtype(term.dtype)
        self._sum = term.new_zeros(self._like.shape, dtype=dtype) if self._sum is None else self._sum.to(dtype)
        tokens.add(self._sum, term)

    def total(self) -> Tensor:
        return torch.zeros_like(self._like) if self._sum is None else self._sum.to(self._like.dtype)


class BackwardPass:
    """Each step differentiates against the merged output and LSE, so the steps' gradients simply add up."""

    def __init__(self, kernel: Kernel, dout: Tensor, q: Tensor, tape: Tape, options: Options) -> None:
        self._kernel, self._dout, self._q = kernel, dout, q
        self._out, self._lse = tape.tensors
        self._sinks = options.sinks
        self._options = options._replace(sinks=None)
        self._dq = GradientSum(q)
        self._dbias: Tensor | None = None

    def run(
        self, steps: Sequence[Step], states: Iterator[Any], k: Tensor, v: Tensor, dk: GradientSum, dv: GradientSum
    ) -> None:
        """With no dropout, `states` may be empty."""
        for queries, keys, call in steps:
            operands = _fit(self._kernel, queries.take(self._q), keys.take(k), keys.take(v))
            dout, out = (_padded(queries.take(x), operands[2].shape[3]) for x in (self._dout, self._out))
            merged = Partial(out, queries.take(self._lse, 2), next(states, None))
            grads = self._kernel.backward(dout, *operands, merged, call, self._options)
            self._dq.add(queries, _trimmed(grads.query, k.shape[3]))
            dk.add(keys, _trimmed(grads.key, k.shape[3]))
            dv.add(keys, _trimmed(grads.value, v.shape[3]))
            self._dbias = grads.bias  # A call with a bias has one step.

    def query_gradient(self) -> Tensor:
        return self._dq.total()

    def finish(self, dk: GradientSum, dv: GradientSum) -> Gradients:
        dsinks = None
        if self._sinks is not None:
            lse = self._lse
            delta = (self._dout.to(lse.dtype) * self._out).sum(-1).mT
            dsinks = -((self._sinks.to(lse.dtype)[:, None] - lse).exp() * delta).sum((0, 2)).to(self._sinks.dtype)
        return Gradients(self.query_gradient(), dk.total(), dv.total(), self._dbias, dsinks)


class LocalAttention:
    def __init__(self, kernel: Kernel, steps: Sequence[Step], direct: bool = False) -> None:
        """`direct` says that one step takes q, k and v as they are, so there is nothing to select, pad or merge."""
        self._kernel, self._steps, self._direct = kernel, steps, direct

    def forward(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tape]:
        if self._direct and options.sinks is None:
            out, lse, state = self._kernel.forward(q, k, v, self._steps[0].call, options)
            return out, Tape([out, lse], [state])
        running = ForwardPass(self._kernel, q, v.shape[3], options)
        running.run(self._steps, k, v)
        out, lse = running.finish()
        return out, Tape([out, lse], running.states)

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, tape: Tape, options: Options) -> Gradients:
        running = BackwardPass(self._kernel, dout, q, tape, options)
        dk, dv = GradientSum(k), GradientSum(v)
        running.run(self._steps, iter(tape.states), k, v, dk, dv)
        return running.finish(dk, dv)


class Flattened:
    """Presents a batch of several rows to `inner` as one long row."""

    def __init__(self, inner: Attention) -> None:
        self._inner = inner

    def forward(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tape]:
        out, tape = self._inner.forward(_one_row(q), _one_row(k), _one_row(v), options)
        return out[0].unflatten(0, q.shape[:2]), tape

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, tape: Tape, options: Options) -> Gradients:
        dq, dk, dv, *rest = self._inner.backward(_one_row(dout), _one_row(q), _one_row(k), _one_row(v), tape, options)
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
