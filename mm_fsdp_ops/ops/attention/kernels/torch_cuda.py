"""PyTorch's own CUDA kernels: flash for everything that it can run, cuDNN where SDPA itself would choose it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from mm_fsdp_ops.ops.attention.kernels.determinism import deterministic_if
from mm_fsdp_ops.ops.attention.kernels.flash_base import FlashArguments, FlashKernel, capability
from mm_fsdp_ops.ops.attention.kernels.interface import AttentionSpec, Kernel, Partial, Scoring

aten = torch.ops.aten
CUDNN_TILE = 128


class _CudnnState(NamedTuple):
    lse_shape: torch.Size
    cum_q: Tensor | None
    cum_k: Tensor | None
    max_q: int
    max_k: int
    seed: Tensor
    offset: Tensor


class TorchCuda(FlashKernel):
    backend = "torch"
    name = "torch-cuda"
    has_softcap = False

    def gap(self, spec: AttentionSpec) -> str | None:
        if not torch.backends.cuda.is_flash_attention_available():
            return "this build of torch"
        if torch.version.hip is not None:  # There a packed call's LSE has a padded row for each document.
            return "ROCm"
        # On these chips the backward lacks the shared memory for wide heads; SDPA makes the same exception.
        major, minor = capability(spec.device)
        width = max(spec.head_dim, spec.value_dim)
        if ((major == 8 and minor >= 6) or major == 12) and width > 192 and (width <= 224 or spec.dropout):
            return f"heads of {width} on compute capability {major}.{minor}"
        return super().gap(spec)

    def flash_forward(self, q: Tensor, k: Tensor, v: Tensor, flash: FlashArguments, scoring: Scoring) -> Partial:
        if _prefers_cudnn(q, k, v, flash, scoring):
            out, lse, *state, _ = aten._scaled_dot_product_cudnn_attention(
                *_swapped(q, k, v), None, True, 0.0, flash.causal, False, scale=scoring.scale
            )
            return Partial(out.transpose(1, 2), lse.flatten(2), _CudnnState(lse.shape, *state))
        out, lse, rng_state, unused, _ = aten._flash_attention_forward(
            q, k, v, *flash[:4], scoring.dropout, flash.causal, False, **_keywords(flash, scoring)
        )
        return Partial(out, lse, (rng_state, unused))

    def flash_backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, merged: Partial, flash: FlashArguments, scoring: Scoring
    ) -> tuple[Tensor, ...]:
        out, lse, state = merged
        if isinstance(state, _CudnnState):
            # cuDNN's graphs are cached by the strides of q, k and v, and assume an output laid out like q.
            dout, out = (_like(q, x) for x in (dout, out))
            grads = aten._scaled_dot_product_cudnn_attention_backward(
                *_swapped(dout, q, k, v, out),
                *(lse.view(state.lse_shape), state.seed, state.offset, None),
                *(state.cum_q, state.cum_k, state.max_q, state.max_k, 0.0, flash.causal),
                scale=scoring.scale,
            )
            return tuple(_swapped(*grads))
        state = state or (q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64))
        with deterministic_if(scoring.deterministic):
            return aten._flash_attention_backward(
                dout, q, k, v, out, lse, *flash[:4], scoring.dropout, flash.causal, *state, **_keywords(flash, scoring)
            )


def _keywords(flash: FlashArguments, scoring: Scoring) -> dict[str, Any]:
    sides = {"window_size_left": flash.left, "window_size_right": flash.right}
    return {"scale": scoring.scale} | {name: None if side < 0 else side for name, side in sides.items()}


def _like(q: Tensor, x: Tensor) -> Tensor:
    wanted = torch.empty_like(q)
    return x if x.stride() == wanted.stride() else wanted.copy_(x)


def _swapped(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def _prefers_cudnn(q: Tensor, k: Tensor, v: Tensor, flash: FlashArguments, scoring: Scoring) -> bool:
    """cuDNN has no window and anchors its causal mask at the top left, so it only gets calls that need neither."""
    if flash.cu_q is not None or (flash.left, flash.right) != (-1, -1) or scoring.dropout or scoring.deterministic:
        return False
    if flash.max_q == 1 or (flash.causal and flash.max_q != flash.max_k):
        return False
    # Its backward can give NaN for a partly filled tile. Causal calls are reported safe from 9.15.1, while the
    # others still failed in later releases.
    ragged = flash.max_q % CUDNN_TILE or flash.max_k % CUDNN_TILE
    if ragged and not (flash.causal and (torch.backends.cudnn.version() or 0) >= 91501):
        return False
    # SDPA applies the backward's stricter limits only to inputs that require a gradient.
    q, k, v = (x.detach().requires_grad_() for x in _swapped(q, k, v))
    with torch.enable_grad():
        choice = torch._fused_sdp_choice(q, k, v, is_causal=flash.causal, enable_gqa=q.shape[1] != k.shape[1])
    return choice == SDPBackend.CUDNN_ATTENTION.value


def load() -> list[Kernel]:
    return [TorchCuda()]
