"""Sorting tokens by expert and back, after op-plugin 517f2e7d and CANN's ops-transformer c29bc106.

Each of T tokens has H channels and picks k experts. Its pick j is slot `t * k + j`, and each slot gets one row.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from mm_fsdp_ops.emulator.kernel import FLOATS, describe, launch, require, rounded

_MAX_PICKS = 512
_INDEX_LIMIT = 2**24 - 1


def npu_moe_token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None, padded_mode: bool = False
) -> tuple[Tensor, Tensor]:
    """`torch_npu.npu_moe_token_permute` on CPU tensors: a copy of each token for each pick, stably sorted by expert.

    Args:
        tokens: `[T, H]` in fp16, bf16 or fp32. It must not be empty.
        indices: The experts picked, `[T, k]` or `[T]` in int32 or int64. k is at most 512. No index is negative, and
            each of them, like T * k, is below 16,777,215.
        num_out_tokens: None or 0 keeps all rows. A positive number keeps at most so many, and a negative one drops so
            many from the end.
        padded_mode: Must be False.

    Returns:
        `(permuted_tokens, sorted_indices)`. The first is differentiable. The second is int32 `[T * k]`, and holds the
        row to which each slot went, even if that row was dropped. It is the inverse of the sorting order.
    """
    _check_permute(tokens, indices, padded_mode)
    least, most = int(indices.min()), int(indices.max())
    require(least >= 0, f"indices must not be negative, got {least}. Mark a dropped slot with the expert count")
    require(most < _INDEX_LIMIT, f"indices must be below {_INDEX_LIMIT}, got {most}")

    def kernel(wide: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        order = indices.flatten().argsort(stable=True)
        kept = order[: num_out_tokens or None]
        return rounded(wide[kept // indices[0].numel()], tokens.dtype), order.argsort().int()

    def backward(grad: Tensor, tokens: Tensor, indices: Tensor, sorted_indices: Tensor) -> tuple[Tensor, None]:
        return npu_moe_token_permute_grad(tokens, grad, indices, sorted_indices), None

    return launch(kernel, tokens, indices, backward=backward)


def npu_moe_token_permute_grad(
    tokens: Tensor, grad_permuted_tokens: Tensor, indices: Tensor, sorted_indices: Tensor, padded_mode: bool = False
) -> Tensor:
    """`torch_npu.npu_moe_token_permute_grad` on CPU tensors. It has no derivative.

    Args:
        tokens, indices, padded_mode: As for `npu_moe_token_permute`. Only the tensors' shapes and dtypes are read.
        grad_permuted_tokens: The gradient of the rows that were kept, with the width and dtype of `tokens`.
        sorted_indices: The forward operator's second result.

    Returns:
        The gradient of `tokens`: each token's rows, summed in fp32 and rounded once.
    """
    grad = grad_permuted_tokens
    _check_permute(tokens, indices, padded_mode)
    is_like_tokens = (grad.dtype, grad.shape[1:]) == (tokens.dtype, tokens.shape[1:])
    expected = f"{tokens.dtype} [rows, {tokens.shape[1]}]"
    require(is_like_tokens, f"grad_permuted_tokens must be {expected}, got {describe(grad)}")
    require(grad.numel(), f"grad_permuted_tokens must not be empty, got {describe(grad)}")
    _check_sorted_indices(sorted_indices, indices.numel())

    def kernel(grad: Tensor) -> Tensor:
        return rounded(_rows_at(grad, sorted_indices.reshape(len(tokens), -1)).sum(1), tokens.dtype)

    return launch(kernel, grad)


def npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Sequence[int] | None = None,
) -> Tensor:
    """`torch_npu.npu_moe_token_unpermute` on CPU tensors: each token's rows, weighted, summed in fp32 and rounded once.

    A slot is skipped if it points past the last row or its weight is exactly 0, so a NaN there does not spread.

    Args:
        permuted_tokens: `[rows, H]` in fp16, bf16 or fp32. It may be empty, but the grad operator refuses that.
        sorted_indices: The row of each slot, int32 `[T * k]`, as `npu_moe_token_permute` returns it.
        probs: The weights, `[T, k]` in the rows' dtype or fp32. Without them k is 1, so nothing is summed.
        padded_mode: Must be False.
        restore_shape: Has no effect.

    Returns:
        A differentiable `[T, H]` with the rows' dtype.
    """
    _check_unpermute(permuted_tokens, sorted_indices, probs, padded_mode)

    def kernel(rows: Tensor, probs: Tensor | None, sorted_indices: Tensor) -> Tensor:
        weights = _weights(probs, sorted_indices)
        slots = sorted_indices.reshape(weights.shape)
        is_read = (slots < len(rows)) & (weights != 0)
        terms = _rows_at(rows, slots) * weights[..., None]
        return rounded(terms.where(is_read[..., None], 0).sum(1), permuted_tokens.dtype)

    def backward(grad: Tensor, rows: Tensor, probs: Tensor | None, sorted_indices: Tensor) -> tuple[Tensor | None, ...]:
        return *npu_moe_token_unpermute_grad(rows, grad, sorted_indices, probs), None

    return launch(kernel, permuted_tokens, probs, sorted_indices, backward=backward)


def npu_moe_token_unpermute_grad(
    permuted_tokens: Tensor,
    grad_unpermuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`torch_npu.npu_moe_token_unpermute_grad` on CPU tensors. It has no derivative.

    Args:
        permuted_tokens, sorted_indices, probs, padded_mode, restore_shape: As for `npu_moe_token_unpermute`. No tensor
            may be empty, no two slots may share a row, and `probs` must have the rows' dtype.
        grad_unpermuted_tokens: The gradient of the forward operator's result, with its shape and dtype.

    Returns:
        `(dpermuted, dprobs)`, like `permuted_tokens` and `probs`. A row that no slot points at is NaN. A slot of weight
        0 is not skipped here, so a NaN in its row reaches `dprobs`. Without `probs`, `dprobs` is None.
    """
    grad = grad_unpermuted_tokens
    _check_unpermute(permuted_tokens, sorted_indices, probs, padded_mode)
    for x in permuted_tokens, sorted_indices:
        require(x.numel(), f"no input may be empty, got {describe(x)}. Skip the call if it has no rows")
    weights = _weights(probs, sorted_indices)
    dtype, shape = permuted_tokens.dtype, [len(weights), permuted_tokens.shape[1]]
    is_like_result = (grad.dtype, list(grad.shape)) == (dtype, shape)
    require(is_like_result, f"grad_unpermuted_tokens must be {dtype} {shape}, got {describe(grad)}")
    # Before release 26.0.0, op-plugin allocates dprobs in the gradient's dtype, and the kernel writes that of probs.
    require(probs is None or probs.dtype == dtype, f"probs must be {dtype} too, or its gradient is spoilt")
    slots = sorted_indices.reshape(weights.shape)
    is_kept = slots < len(permuted_tokens)
    targets = slots[is_kept].long()
    # Each slot overwrites its row, so which of two would win is a matter of timing.
    require(len(targets.unique()) == len(targets), "sorted_indices must not name a row twice")

    def kernel(rows: Tensor, dy: Tensor, weights: Tensor) -> tuple[Tensor, Tensor | None]:
        drows = torch.full_like(rows, torch.nan)
        drows[targets] = (weights[..., None] * dy[:, None])[is_kept]
        dweights = (_rows_at(rows, slots) * dy[:, None]).sum(2)
        return rounded(drows, dtype), None if probs is None else rounded(dweights, probs.dtype)

    return launch(kernel, permuted_tokens, grad, weights)


def _check_rows(argument: str, rows: Tensor, padded_mode: bool) -> None:
    require(not padded_mode, "padded_mode=True is not supported")
    is_matrix = rows.dtype in FLOATS and rows.dim() == 2
    require(is_matrix, f"{argument} must be an fp16, bf16 or fp32 matrix, got {describe(rows)}")


def _check_permute(tokens: Tensor, indices: Tensor, padded_mode: bool) -> None:
    _check_rows("tokens", tokens, padded_mode)
    given = f"got {describe(tokens)} and {describe(indices)}"
    require(indices.dtype in (torch.int32, torch.int64), f"indices must be int32 or int64, got {indices.dtype}")
    require(indices.dim() in (1, 2) and len(indices) == len(tokens), f"indices must be [T, k] or [T], {given}")
    # The sources do not say what an empty input does.
    require(tokens.numel() and indices.numel(), f"no input may be empty, {given}. Skip the call if it has no rows")
    require(indices[0].numel() <= _MAX_PICKS, f"k is at most {_MAX_PICKS}, {given}")
    require(indices.numel() < _INDEX_LIMIT, f"T * k must be below {_INDEX_LIMIT}, {given}")


def _check_unpermute(rows: Tensor, sorted_indices: Tensor, probs: Tensor | None, padded_mode: bool) -> None:
    _check_rows("permuted_tokens", rows, padded_mode)
    if probs is not None:
        given = f"got {describe(probs)}"
        require(probs.dim() == 2, f"probs must be [T, k], {given}")
        require(probs.dtype in (rows.dtype, torch.float32), f"probs must be {rows.dtype} or fp32, {given}")
        require(probs.shape[1] <= _MAX_PICKS, f"k is at most {_MAX_PICKS}, {given}")
    _check_sorted_indices(sorted_indices, (sorted_indices if probs is None else probs).numel())


def _check_sorted_indices(sorted_indices: Tensor, slots: int) -> None:
    fits = (sorted_indices.dtype, sorted_indices.shape) == (torch.int32, (slots,))
    require(fits, f"sorted_indices must be int32 [{slots}], got {describe(sorted_indices)}")
    require(slots < _INDEX_LIMIT, f"T * k must be below {_INDEX_LIMIT}, got {slots}")
    require((sorted_indices >= 0).all(), "sorted_indices must not be negative")


def _weights(probs: Tensor | None, sorted_indices: Tensor) -> Tensor:
    return sorted_indices.new_ones((len(sorted_indices), 1), dtype=torch.float32) if probs is None else probs


def _rows_at(rows: Tensor, slots: Tensor) -> Tensor:
    """`[T, k, H]` for `[T, k]` slots, with zeros for those that point past the last row."""
    return torch.cat([rows, rows.new_zeros(1, rows.shape[1])])[slots.long().clamp(max=len(rows))]
