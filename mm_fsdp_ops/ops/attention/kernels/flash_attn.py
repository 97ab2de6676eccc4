"""flash-attn 2, 3 and 4, through the private forward and backward pairs.

The public functions cannot serve a ring: their backward takes no merged output or LSE.
"""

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


def _arguments_of(function: Callable[..., Any]) -> dict[str, bool]:
    """The name of each argument, and whether it is required."""
    if isinstance(function, torch.library.CustomOpDef):
        return {item.name: not item.has_default_value() for item in function._opoverload._schema.arguments}
    return {name: item.default is item.empty for name, item in inspect.signature(function).parameters.items()}


def _by_name(function: Callable[..., Any], needed: str) -> Callable[..., Any]:
    """Call `function` with those keywords that it has, and None for the required ones that we do not know.

    The argument lists differ from release to release. `needed` names the arguments that change the result, with `|`
    between spellings, so that a renamed one is an error and not a silent default.
    """
    required = _arguments_of(function)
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
    forward_marks = ""
    """Further ones, which only the forward function has."""

    def __init__(self) -> None:
        self.interface = importlib.import_module(self.module)
        if getattr(self.interface, "USE_TRITON_ROCM", False):
            raise ImportError("its Triton back end for ROCm is not exact under windows, and has another LSE layout")
        self.has_softcap = torch.version.hip is None  # The compiled ROCm kernels take the argument and ignore it.
        self._dense = self._pair(self.dense, _SCORING + self.marks)
        self._packed = self._pair(self.packed, _SCORING + self.marks + _OFFSETS)

    def _pair(self, names: tuple[str, str], needed: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
        forward, backward = (getattr(self.interface, name) for name in names)
        return _by_name(forward, needed + self.forward_marks), _by_name(backward, needed + " deterministic")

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

    def __init__(self) -> None:
        super().__init__()
        # The kernels of 2.7.3 to 2.8.3 take `deterministic` and ignore it. Their module has no version, but its
        # backward renamed `causal` only after the fix.
        self._repeatable = "is_causal" in _arguments_of(self.interface._flash_attn_backward)

    def gap(self, spec: AttentionSpec) -> str | None:
        if spec.deterministic and not self._repeatable:
            return "a deterministic backward in this release (3.0.0 has one)"
        if spec.deterministic and max(spec.head_dim, spec.value_dim) > 192:
            return "a deterministic backward with heads wider than 192"
        return super().gap(spec)


class FlashAttn4(_FlashAttn):
    """Its betas share their signatures and differ in their kernels, so only the version tells them apart."""

    name = "flash-attn-4"
    module = "flash_attn.cute.interface"
    dense = packed = "_flash_attn_fwd", "_flash_attn_bwd"
    forward_marks = " return_lse learnable_sink"
    architectures = range(9, 12)
    has_dropout = False

    def __init__(self) -> None:
        # Before the import, which can fail in any way for a beta that is older than its dependencies.
        self._release = Version(importlib.metadata.version("flash-attn-4"))
        if self._release < Version("4.0.0b26"):
            raise ImportError(f"{self._release} has faults in both passes; 4.0.0b26 is the first usable release")
        super().__init__()

    def gap(self, spec: AttentionSpec) -> str | None:
        if lacking := super().gap(spec):
            return lacking
        # Until then a separate kernel has this size, without windows, softcap or a deterministic backward.
        limited = capability(spec.device)[0] > 9 and self._release < Version("4.0.0b39")
        if limited and self.head_dims(spec.head_dim, spec.value_dim) == (256, 256):
            return "heads this wide on this GPU before 4.0.0b39"
        return None

    def has_sinks(self, device: torch.device) -> bool:
        """Earlier betas overflow on a sink far above a query's scores."""
        return self._release >= Version("4.0.0b43")

    def head_dims(self, head_dim: int, value_dim: int) -> tuple[int, int]:
        """Above 128, Blackwell has two sizes. Like flash-attn itself, this goes by the current device."""
        if max(head_dim, value_dim) <= 128 or capability(torch.device("cuda"))[0] == 9:
            return super().head_dims(head_dim, value_dim)
        return (192, 128) if head_dim <= 192 and value_dim <= 128 else (256, 256)

    def keywords(self, flash: FlashArguments, scoring: Scoring) -> dict[str, Any]:
        # None is unbounded in every beta, while some read -1 as a distance.
        sides = {"window_size_left": flash.left, "window_size_right": flash.right}
        keywords = super().keywords(flash, scoring) | {name: None for name, side in sides.items() if side < 0}
        # Only the forward pass has sinks. They reach the backward through the LSE.
        return keywords if scoring.sinks is None else keywords | {"learnable_sink": scoring.sinks.detach().float()}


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
