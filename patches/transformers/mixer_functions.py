"""The functions by which transformers' recurrent layers look along the sequence, each turned into our operator.

Every family has its own copy of them, under the same names. Each replacement below takes the batch's `Recurrence`, the
stock function, and then that function's arguments. Further keywords are the model's own, and mean nothing here.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.core.registry import TORCH
from mm_fsdp_ops.ops.recurrence.entry import Recurrence
from mm_fsdp_ops.ops.recurrence.interface import Options, Tokens
from mm_fsdp_ops.patches.fusion.probe import in_clean_thread
from mm_fsdp_ops.sequence.shard import Shard

Stock = Callable[..., Any]


def convolution(
    recurrence: Recurrence,
    stock: Stock,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    """`x` is `[rows, channels, tokens]`."""
    spacing = {} if dilation == 1 else {"dilation": dilation}

    def on_one_row(spaced: Tensor) -> Tensor:
        return stock(spaced.mT[None], weight, bias, activation=activation, **spacing)[0].mT

    out = recurrence.convolve(x.mT.flatten(0, 1), weight, bias, activation, dilation, on_one_row)
    return out.unflatten(0, (len(x), -1)).mT


def delta_rule(
    recurrence: Recurrence,
    stock: Stock,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """The gated delta rule has a decay `g` for each head, and KDA one for each number of a key."""
    _refuse_states(initial_state, output_final_state)
    tokens = Tokens(query, key, value, g if g.dim() == 4 else g[..., None], beta[..., None])
    return _scan(recurrence, tokens, Options(query.shape[-1] ** -0.5, use_qk_l2norm_in_kernel)).to(query.dtype), None


def mamba2_scan(
    recurrence: Recurrence,
    stock: Stock,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    return_final_states: bool = False,
    **_: Any,
) -> Tensor:
    """`hidden_states` is `[rows, tokens, heads, width]`. The result is in fp32, as the stock one is."""
    _refuse_states(initial_states, return_final_states)
    step = _time_step(dt, dt_bias, dt_softplus).clamp(*dt_limit)[..., None]
    out = _scan(recurrence, Tokens(C, B, hidden_states * step, A[:, None] * step), Options())
    return out if D is None else out + D[:, None] * hidden_states


def mamba_scan(
    recurrence: Recurrence,
    stock: Stock,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    use_mambapy: bool = False,
    use_associative_scan: bool = False,
    **_: Any,
) -> Tensor:
    """Tokens come last here. Each channel is a head with one value, and all share one key head."""
    _refuse_states(None, return_last_state)
    step = _time_step(dt.mT, delta_bias, delta_softplus)[..., None]
    tokens = Tokens(C.mT[:, :, None], B.mT[:, :, None], hidden_states.mT[..., None] * step, A * step)
    out = _scan(recurrence, tokens, Options()).squeeze(-1).mT
    if D is not None:
        out = out + D[:, None] * hidden_states
    return out if z is None else out * F.silu(z)


def no_shortcut(*args: Any, **kwargs: Any) -> None:
    """A layer first offers all its work to one fused kernel. Given None, it calls the convolution and the scan."""


def _time_step(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    step = dt.to(torch.promote_types(dt.dtype, torch.float32))
    if bias is not None:
        step = step + bias
    return F.softplus(step) if softplus else step


def _scan(recurrence: Recurrence, rows: Tokens, options: Options) -> Tensor:
    return recurrence.scan(rows.map(lambda tensor: tensor.flatten(0, 1)), options).unflatten(0, rows.v.shape[:2])


def _refuse_states(initial: Tensor | None, wants_final: bool) -> None:
    if initial is not None or wants_final:
        raise UnsupportedError("Recurrent layers cannot take a cache with a packed or sharded batch. Leave it out.")


CONVOLUTION = "causal_conv1d_fn"
GATED_DELTA_RULE = "torch_chunk_gated_delta_rule"
SCANS: dict[str, Callable[..., Any]] = {
    GATED_DELTA_RULE: delta_rule,
    "chunk_kimi_delta_attention": delta_rule,
    "mamba2_chunk_scan": mamba2_scan,
    "mamba_selective_scan": mamba_scan,
}
REPLACEMENTS = {CONVOLUTION: convolution, **SCANS}
SHORTCUTS = "mamba2_split_conv1d_scan_combined", "mamba_inner_fn"


def in_plain_torch(function: Any) -> Any:
    """The function as the family's file has it, without what picks a fused kernel for it."""
    if isinstance(function, torch.nn.Module):  # The kernels package makes it a module, and has no public way back.
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    return inspect.unwrap(function)


@functools.cache
def is_the_usual_function(name: str, function: Stock) -> bool:
    """Whether a family's copy has no argument that we would ignore, and gives our results on a small example."""
    stock, ours = in_plain_torch(function), REPLACEMENTS[name]
    named = {item.name for item in inspect.signature(stock).parameters.values() if item.kind is not item.VAR_KEYWORD}
    if not named <= {"hidden_states", *inspect.signature(ours).parameters}:  # Older releases call that one `x`.
        return False

    def agrees() -> bool:
        args, kwargs = _example(name)
        shard = Shard.of_row([5], None)
        results = ours(Recurrence(shard, torch.device("cpu"), TORCH), stock, *args, **kwargs), stock(*args, **kwargs)
        actual, expected = (result[0] if isinstance(result, tuple) else result for result in results)
        return actual.shape == expected.shape and torch.allclose(actual, expected, rtol=1e-4, atol=1e-5)

    return in_clean_thread(agrees)


def _example(name: str) -> tuple[list[Any], dict[str, Any]]:
    """One row of 5 tokens, with 2 heads and keys of 3 numbers."""
    draw = functools.partial(torch.rand, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    if name == CONVOLUTION:
        return [draw(1, 2, 5), draw(2, 3), draw(2)], {"activation": "silu"}
    if SCANS[name] is delta_rule:
        decay = -draw(1, 5, 2) if name == GATED_DELTA_RULE else -draw(1, 5, 2, 3)
        gates = {"g": decay, "beta": draw(1, 5, 2), "use_qk_l2norm_in_kernel": True}
        return [draw(1, 5, 2, 3), draw(1, 5, 2, 3), draw(1, 5, 2, 4)], gates
    if SCANS[name] is mamba2_scan:
        options = {"chunk_size": 4, "D": draw(2), "dt_bias": draw(2), "dt_softplus": True, "dt_limit": (1.0, 1.5)}
        return [draw(1, 5, 2, 4), draw(1, 5, 2), -draw(2), draw(1, 5, 1, 3), draw(1, 5, 1, 3)], options
    options = {"D": draw(2), "z": draw(1, 2, 5), "delta_bias": draw(2), "delta_softplus": True}
    return [draw(1, 2, 5), draw(1, 2, 5), -draw(2, 3), draw(1, 3, 5), draw(1, 3, 5)], options
