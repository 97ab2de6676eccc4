"""flash-attn 2, 3 and 4, through the private forward and backward pairs.

The public functions cannot serve a ring: their backward takes no merged output or LSE.
"""

from __future__ import annotations

import importlib
import importlib.metadata
import inspect
from collections.abc import Callable
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.ops.attention.kernels.flash_base import FlashArguments, FlashKernel, capability
from mm_fsdp_ops.ops.attention.kernels.interface import AttentionSpec, Kernel, Partial, Scoring


def _by_name(function: Callable[..., Any], needed: str) -> Callable[..., Any]:
    """KernelCall `function` with those keywords that it has, and None for the required ones that we do not know.

    The argument lists differ from release to release. `needed` names the arguments that change the result, with `|`
    between spellings, so that a renamed one is an error and not a silent default.
    """
    if isinstance(function, torch.library.CustomOpDef):
        required = {item.name: not item.has_default_value() for item in function._opoverload._schema.arguments}
    else:
        required = {name: item.default is item.empty for name, item in inspect.signature(function).parameters.items()}
    if missing := [names for names in needed.split() if not required.keys() & names.split("|")]:
        raise ImportError(f"this release has no argument {missing[0]}")
    blanks = {name: None for name, is_required in required.items() if is_required}
    return lambda **known: function(**blanks | {name: value for name, value in known.items() if name in required})


_SCORING = "softmax_scale causal|is_causal softcap window_size|window_size_left window_size|window_size_right"
_OFFSETS = " cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"


class _FlashAttn(FlashKernel):
    backend = "flash-attn"
    module: str
    dense: tuple[str, str]
    packed: tuple[str, str]
    """The names of the forward and the backward function."""
    marks = ""
    """Arguments that tell a usable release from an older one."""

    def __init__(self) -> None:
        module = importlib.import_module(self.module)
        needed = _SCORING + self.marks
        self._dense = [_by_name(getattr(module, name), needed) for name in self.dense]
        self._packed = [_by_name(getattr(module, name), needed + _OFFSETS) for name in self.packed]

    def keywords(self, flash: FlashArguments, scoring: Scoring) -> dict[str, Any]:
        packed = flash.cu_q is not None
        return {
            "cu_seqlens_q": flash.cu_q,
            "cu_seqlens_k": flash.cu_k,
            "max_seqlen_q": flash.max_q if packed else None,
            "max_seqlen_k": flash.max_k if packed else None,
            "softmax_scale": scoring.scale,
            "causal": flash.causal,
            "is_causal": flash.causal,
            "window_size": (flash.left, flash.right),
            "window_size_left": flash.left,
            "window_size_right": flash.right,
            "softcap": scoring.softcap or 0.0,
            "dropout_p": scoring.dropout,
            "deterministic": scoring.deterministic,
            "return_softmax": False,
            "return_lse": True,
        }

    def flash_forward(self, q: Tensor, k: Tensor, v: Tensor, flash: FlashArguments, scoring: Scoring) -> Partial:
        forward, _ = self._dense if flash.cu_q is None else self._packed
        results = forward(q=q, k=k, v=v, **self.keywords(flash, scoring))
        return Partial(results[0], results[1], results[3] if self.has_dropout else None)

    def flash_backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, merged: Partial, flash: FlashArguments, scoring: Scoring
    ) -> tuple[Tensor, ...]:
        _, backward = self._dense if flash.cu_q is None else self._packed
        dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
        saved = {"out": merged.out, "softmax_lse": merged.lse, "lse": merged.lse, "rng_state": merged.state}
        backward(dout=dout, q=q, k=k, v=v, dq=dq, dk=dk, dv=dv, **saved, **self.keywords(flash, scoring))
        return dq, dk, dv


class FlashAttn2(_FlashAttn):
    name = "flash-attn-2"
    module = "flash_attn.flash_attn_interface"
    dense = "_flash_attn_forward", "_flash_attn_backward"
    packed = "_flash_attn_varlen_forward", "_flash_attn_varlen_backward"
    marks = " dropout_p window_size_left"  # Before 2.7 the window was a pair, and the second result was not the LSE.

    def gap(self, spec: AttentionSpec) -> str | None:
        wide = max(spec.head_dim, spec.value_dim) > 192
        if wide and spec.dropout and capability(spec.device) not in ((8, 0), (9, 0)):
            return "dropout with heads wider than 192 on this GPU"
        return super().gap(spec)


class FlashAttn3(_FlashAttn):
    name = "flash-attn-3"
    module = "flash_attn_interface"
    dense = packed = "_flash_attn_forward", "_flash_attn_backward"
    architectures = range(9, 10)
    has_dropout = False

    def gap(self, spec: AttentionSpec) -> str | None:
        if spec.deterministic and max(spec.head_dim, spec.value_dim) > 192:
            return "a deterministic backward with heads wider than 192"
        return super().gap(spec)


class FlashAttn4(_FlashAttn):
    name = "flash-attn-4"
    module = "flash_attn.cute.interface"
    dense = packed = "_flash_attn_fwd", "_flash_attn_bwd"
    architectures = range(9, 12)
    has_dropout = False

    def __init__(self) -> None:
        super().__init__()
        # Earlier betas take softcap in the backward and ignore it, so no signature tells them apart.
        if Version(release := importlib.metadata.version("flash-attn-4")) < Version("4.0.0b9"):
            raise ImportError(f"{release} has an incomplete backward; 4.0.0b9 is the first usable release")

    def gap(self, spec: AttentionSpec) -> str | None:
        if capability(spec.device)[0] > 9 and max(spec.head_dim, spec.value_dim) > 128:
            return "heads wider than 128 on this GPU"
        return super().gap(spec)

    def keywords(self, flash: FlashArguments, scoring: Scoring) -> dict[str, Any]:
        # None is unbounded in every beta, while some read -1 as a distance.
        sides = {"window_size_left": flash.left, "window_size_right": flash.right}
        return super().keywords(flash, scoring) | {name: None for name, side in sides.items() if side < 0}


def load() -> list[Kernel]:
    """The installed versions, the most specialised first."""
    kernels: list[Kernel] = []
    failures = []
    for version in FlashAttn3, FlashAttn4, FlashAttn2:
        try:
            kernels.append(version())
        except (ImportError, AttributeError, OSError, RuntimeError) as error:
            failures.append(f"{version.name}: {error}")
    if not kernels:
        raise UnsupportedError(
            f"No flash-attn can be imported ({'; '.join(failures)}). Install one built for this torch, or use "
            "backend='torch', which runs PyTorch's own flash kernel."
        )
    return kernels
