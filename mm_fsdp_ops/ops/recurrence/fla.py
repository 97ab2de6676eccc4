"""flash-linear-attention's kernels. Each takes a gradient for the final state, which passing states needs."""

from __future__ import annotations

import functools
import importlib.util
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.core.devices import sent_to
from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.ops.recurrence import FLA
from mm_fsdp_ops.ops.recurrence.interface import Kernel, Options, Tokens
from mm_fsdp_ops.ops.recurrence.tiles import for_each_head

WIDEST_KEY = 256
_FUNCTIONS = {
    "gated delta rule": ("fla.ops.gated_delta_rule", "chunk_gated_delta_rule"),
    "KDA": ("fla.ops.kda", "chunk_kda"),
    "Mamba 2": ("fla.ops.simple_gla", "chunk_simple_gla"),
    "convolution": ("fla.modules.causal_conv1d", "causal_conv1d"),
}


def load() -> list[Kernel]:
    try:
        functions = {use: getattr(importlib.import_module(module), name) for use, (module, name) in _FUNCTIONS.items()}
    except (ImportError, AttributeError, OSError, RuntimeError) as error:
        raise UnsupportedError(
            f"flash-linear-attention cannot be imported: {error}. Install flash-linear-attention 0.6.2, and on Ascend "
            "triton-ascend."
        ) from error
    scan, convolve = functools.partial(_scan, functions), functools.partial(_convolve, functions["convolution"])
    return [Kernel(FLA, "flash-linear-attention", scan, _gap, convolve)]


def _gap(tokens: Tokens) -> str | None:
    if tokens.beta is None and tokens.log_decay.shape[-1] > 1:
        return "flash-linear-attention has no kernel for Mamba 1's scan"
    if tokens.k.shape[-1] > WIDEST_KEY or tokens.q.dtype == torch.float64:
        return f"flash-linear-attention takes keys of at most {WIDEST_KEY} numbers, and no float64"
    if tokens.beta is None and _refuses_mamba_2():
        return "on Hopper, flash-linear-attention's kernel for Mamba 2 needs Triton 3.7.1 or tilelang"
    return None


@functools.cache
def _refuses_mamba_2() -> bool:
    """Its backward pass raises there, since those releases of Triton compile it wrongly."""
    flags = importlib.import_module("fla.utils")
    is_faulty = flags.IS_NVIDIA_HOPPER and flags.TRITON_ABOVE_3_4_0 and not flags.TRITON_ABOVE_3_7_1
    return is_faulty and importlib.util.find_spec("tilelang") is None


def _scan(
    functions: dict[str, Any],
    tokens: Tokens,
    options: Options,
    lengths: Sequence[int],
    initial: Tensor | None,
    wants_final: bool,
) -> tuple[Tensor, Tensor | None]:
    q, k, v, log_decay, beta = tokens
    on_host, on_device = _offsets(tuple(lengths), v.device)
    keywords = {"scale": options.scale, "initial_state": initial, "output_final_state": wants_final}
    keywords |= {"cu_seqlens": on_device, "cu_seqlens_cpu": on_host}
    has_one_decay = log_decay.shape[-1] == 1
    keywords["g"] = (log_decay.squeeze(-1) if has_one_decay else log_decay)[None]
    if beta is None:
        function = functions["Mamba 2"]
        q, k = for_each_head(q, v.shape[1]), for_each_head(k, v.shape[1])
    else:
        function = functions["gated delta rule" if has_one_decay else "KDA"]
        keywords |= {"beta": beta.squeeze(-1)[None], "use_qk_l2norm_in_kernel": options.normalize}
    out, final = function(q[None], k[None], v.to(q.dtype)[None], **keywords)
    return out[0].to(v.dtype), final


@functools.lru_cache(maxsize=8)
@torch.inference_mode(False)
def _offsets(lengths: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """The library caches its index tables by the identity of these, so only the first layer waits for the device."""
    on_host = torch.tensor([0, *itertools.accumulate(lengths)], device="cpu")
    return on_host, sent_to(device, on_host)


def _convolve(function: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    return function(hidden[None], weight, bias, activation=activation)[0][0]
