"""The lightning indexer and sparse flash attention of Atlas A2 and A3, after op-plugin 517f2e7d and CANN's
ops-transformer 107749eb. Only the BSND layout with whole rows and single keys is emulated."""

import torch
from torch import Tensor

from mm_fsdp_ops.emulator.kernel import describe, launch, require, rounded

HALF_PRECISION = torch.float16, torch.bfloat16
UNBOUNDED = 2**63 - 1
BOTTOM_RIGHT_CAUSAL = 3
_LARGE_COUNTS = range(1024, 8193, 1024)


def npu_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
    pre_tokens: int = UNBOUNDED,
    next_tokens: int = UNBOUNDED,
    return_value: bool = False,
) -> tuple[Tensor, Tensor]:
    """`torch_npu.npu_lightning_indexer` on CPU tensors: the keys with the highest sum of `weights * relu(query . key)`.

    The vendor does not say which of two equal scores wins.

    Args:
        query: `[B, S1, N, 128]`, fp16 or bf16, with at most 64 heads.
        key: `[B, S2, 1, 128]`, in the same dtype.
        weights: `[B, S1, N]`, in that dtype or in fp32.
        sparse_count: 1 to 2048, or a multiple of 1024 up to 8192.
        sparse_mode: 0 shows every key. 3 is causal, with the last query at the last key.
        pre_tokens, next_tokens: The vendor takes only their defaults.
        actual_seq_lengths_query, actual_seq_lengths_key, block_table, layout_query, layout_key, return_value: Only
            their defaults are emulated.

    Returns:
        `[B, S1, 1, sparse_count]` in int32, the best key first and -1 where there are too few, and an empty tensor.
    """
    _require_emulated([layout_query, layout_key], actual_seq_lengths_query, actual_seq_lengths_key, block_table)
    require(not return_value, "return_value is not emulated")
    _check_modes(sparse_mode, pre_tokens, next_tokens)
    _check_pair(query, key, 128, "query and key")
    require(query.shape[2] <= 64, f"query must have at most 64 heads, got {describe(query)}")
    fits = weights.shape == query.shape[:3] and weights.dtype in (query.dtype, torch.float32)
    require(fits, f"weights must have a number for each query head, in its dtype or fp32, got {describe(weights)}")
    require(1 <= sparse_count <= 2048 or sparse_count in _LARGE_COUNTS, f"sparse_count cannot be {sparse_count}")

    def kernel(q: Tensor, k: Tensor, w: Tensor) -> Tensor:
        scores = sum(w[..., head, None] * (q[:, :, head] @ k[:, :, 0].mT).relu() for head in range(q.shape[2]))
        hidden = ~_causal(q.shape[1], k.shape[1], sparse_mode)
        values, picks = torch.where(hidden, -torch.inf, scores).topk(min(sparse_count, k.shape[1]))
        picks = picks.masked_fill(values == -torch.inf, -1).int()
        return torch.nn.functional.pad(picks, (0, sparse_count - picks.shape[2]), value=-1)[:, :, None]

    return launch(kernel, query.detach(), key.detach(), weights.detach()), query.new_empty(0)


def npu_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    *,
    block_table: Tensor | None = None,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = UNBOUNDED,
    next_tokens: int = UNBOUNDED,
    attention_mode: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`torch_npu.npu_sparse_flash_attention` on CPU tensors: latent attention to picked keys.

    Args:
        query: `[B, S1, N, 512]`, fp16 or bf16. N is a power of 2, up to 128.
        key, value: `[B, S2, 1, 512]`, with the same numbers in both.
        sparse_indices: `[B, S1, 1, picks]` in int32. Each row has its -1s last.
        query_rope, key_rope: 64 further channels of the queries and the keys.
        sparse_mode: 0 shows every pick. 3 also hides later keys, with the last query at the last key.
        attention_mode: It must be 2, although the default is 0.
        return_softmax_lse: The backward pass needs True.
        sinks: Only Ascend 950 takes them.
        scale_value: The factor on the scores.
        pre_tokens, next_tokens: The vendor takes only their defaults.
        block_table, actual_seq_lengths_query, actual_seq_lengths_kv, sparse_block_size, layout_query, layout_kv: Only
            their defaults are emulated.

    Returns:
        The output, like `query`. Then the highest score and the sum of weights, `[B, 1, S1, N]` in fp32, or empty.
    """
    _require_emulated([layout_query, layout_kv], actual_seq_lengths_query, actual_seq_lengths_kv, block_table)
    require(sinks is None, "Atlas A2 and A3 take no sinks")
    require(attention_mode == 2, f"attention_mode must be 2, got {attention_mode}")
    _check_modes(sparse_mode, pre_tokens, next_tokens)
    _check_attention(query, key, value, sparse_indices, query_rope, key_rope, sparse_block_size)

    def kernel(q: Tensor, k: Tensor, v: Tensor, q_rope: Tensor, k_rope: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scores = _scores(q, k, q_rope, k_rope, sparse_indices, scale_value, sparse_mode)
        maxima = scores.amax(-1, keepdim=True)
        weights = (scores - maxima).exp()
        sums = weights.sum(-1, keepdim=True)
        statistics = (x[:, None, ..., 0].contiguous() if return_softmax_lse else x.new_empty(0) for x in (maxima, sums))
        return rounded(weights / sums @ v.transpose(1, 2), query.dtype), *statistics  # type: ignore[return-value]

    def backward(d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        q_rope, k_rope, maxima, sums = others
        tensors = sparse_indices, d_out, out.detach(), maxima, sums
        return npu_sparse_flash_attention_grad(
            q, k, v, *tensors, scale_value, 1, q_rope, k_rope, sparse_mode=sparse_mode
        )

    out, maxima, sums = launch(kernel, query, key, value, query_rope, key_rope, backward=backward)
    return out, maxima, sums


def npu_sparse_flash_attention_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    d_out: Tensor,
    out: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    scale_value: float,
    sparse_block_size: int,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    actual_seq_qlen: Tensor | None = None,
    actual_seq_kvlen: Tensor | None = None,
    layout: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = UNBOUNDED,
    next_tokens: int = UNBOUNDED,
    attention_mode: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`torch_npu.npu_sparse_flash_attention_grad` on CPU tensors. It has no derivative.

    It takes less than the forward operator does: a multiple of 1024 picks up to 8192, 256 rows, and 128K tokens.

    Args:
        query, key, value, sparse_indices, scale_value, sparse_block_size, query_rope, key_rope, sparse_mode,
            pre_tokens, next_tokens, attention_mode: As in the forward call.
        d_out: The gradient of the output.
        out, softmax_max, softmax_sum: What the forward call returned.
        actual_seq_qlen, actual_seq_kvlen, layout: Only their defaults are emulated.

    Returns:
        The gradients of `query`, `key`, `value`, `query_rope` and `key_rope`.
    """
    _require_emulated([layout], actual_seq_qlen, actual_seq_kvlen)
    _check_modes(sparse_mode, pre_tokens, next_tokens)
    _check_attention(query, key, value, sparse_indices, query_rope, key_rope, sparse_block_size)
    require(sparse_indices.shape[3] in _LARGE_COUNTS, f"picks must be 1024, 2048 ... 8192: {describe(sparse_indices)}")
    require(len(query) <= 256 and max(query.shape[1], key.shape[1]) <= 2**17, "it takes 256 rows of 128K tokens")
    require(all((x.shape, x.dtype) == (query.shape, query.dtype) for x in (d_out, out)), "d_out and out are like query")
    for statistic in softmax_max, softmax_sum:
        is_right = statistic.shape == (len(query), 1, *query.shape[1:3]) and statistic.dtype == torch.float32
        require(is_right, f"the statistics must be fp32 [B, 1, S1, N], got {describe(statistic)}")

    def kernel(q: Tensor, k: Tensor, v: Tensor, q_rope: Tensor, k_rope: Tensor, dy: Tensor, y: Tensor) -> tuple:
        scores = _scores(q, k, q_rope, k_rope, sparse_indices, scale_value, sparse_mode)
        weights = (scores - softmax_max[:, 0, ..., None]).exp() / softmax_sum[:, 0, ..., None]
        d_scores = weights * (dy @ v.permute(0, 2, 3, 1) - (dy * y).sum(-1, keepdim=True)) * scale_value
        dq, dq_rope = (d_scores @ keys.transpose(1, 2) for keys in (k, k_rope))
        dk, dv, dk_rope = (
            torch.einsum("bsnk,bsnd->bkd", *factors)[:, :, None]
            for factors in ((d_scores, q), (weights, dy), (d_scores, q_rope))
        )
        return tuple(rounded(grad, query.dtype) for grad in (dq, dk, dv, dq_rope, dk_rope))

    return launch(kernel, query, key, value, query_rope, key_rope, d_out, out)


def _scores(q: Tensor, k: Tensor, q_rope: Tensor, k_rope: Tensor, picks: Tensor, scale: float, mode: int) -> Tensor:
    """`[B, S1, N, S2]`, -inf for each key that is not picked."""
    shown = torch.zeros(*picks.shape[:3], k.shape[1] + 1, dtype=torch.bool).scatter_(3, picks.long() + 1, True)
    shown = shown[..., 1:] & _causal(q.shape[1], k.shape[1], mode)[:, None]
    scores = torch.cat([q, q_rope], 3) @ torch.cat([k, k_rope], 3).permute(0, 2, 3, 1)
    return torch.where(shown, scores * scale, -torch.inf)


def _causal(queries: int, keys: int, mode: int) -> Tensor:
    everything = torch.ones(queries, keys, dtype=torch.bool)
    return everything.tril(keys - queries) if mode == BOTTOM_RIGHT_CAUSAL else everything


def _require_emulated(layouts: list[str], *optional: Tensor | None) -> None:
    is_plain = set(layouts) == {"BSND"} and all(tensor is None for tensor in optional)
    require(is_plain, "only the BSND layout, with no lengths and no block table, is emulated")


def _check_modes(sparse_mode: int, pre_tokens: int, next_tokens: int) -> None:
    require(sparse_mode in (0, BOTTOM_RIGHT_CAUSAL), f"sparse_mode must be 0 or 3, got {sparse_mode}")
    require(pre_tokens == next_tokens == UNBOUNDED, "pre_tokens and next_tokens must keep their defaults")


def _check_pair(query: Tensor, key: Tensor, width: int, names: str) -> None:
    given = f"got {describe(query)} and {describe(key)}"
    require(query.dtype == key.dtype and query.dtype in HALF_PRECISION, f"{names} must be fp16 or bf16, {given}")
    require(
        query.dim() == key.dim() == 4 and query.numel() and key.numel(), f"{names} must be 4-D and not empty, {given}"
    )
    fits = query.shape[3] == width and key.shape[2:] == (1, width) and len(query) == len(key)
    require(fits, f"{names} must have {width} channels, and the key one head, {given}")
    require(query.is_contiguous() and key.is_contiguous(), f"{names} must be contiguous")


def _check_attention(
    query: Tensor, key: Tensor, value: Tensor, picks: Tensor, q_rope: Tensor | None, k_rope: Tensor | None, block: int
) -> None:
    require(block == 1, "only sparse_block_size=1 is emulated")
    _check_pair(query, key, 512, "query and key")
    require(q_rope is not None and k_rope is not None, "query_rope and key_rope are needed")
    assert q_rope is not None
    assert k_rope is not None
    _check_pair(q_rope, k_rope, 64, "query_rope and key_rope")
    require(value.shape == key.shape and torch.equal(value.nan_to_num(), key.nan_to_num()), "value must equal key")
    require(query.shape[2] in [2**power for power in range(8)], f"the heads must be 1, 2, 4 ... 128: {describe(query)}")
    fits = picks.dtype == torch.int32 and picks.shape[:3] == (*query.shape[:2], 1) and picks.is_contiguous()
    require(fits and picks.numel(), f"sparse_indices must be contiguous int32 [B, S1, 1, picks], got {describe(picks)}")
    is_valid = picks >= 0
    require((is_valid[..., :-1] >= is_valid[..., 1:]).all(), "each row of sparse_indices must have its -1s last")
    require(picks.max() < key.shape[1], "sparse_indices has a key that does not exist")
