"""The operators' layouts, length lists and size limits."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from mm_fsdp_ops.emulator.kernel import FLOATS, require

LANES = 8
# The vendor's documents give 1K, 2K and 20000 segments. The emulator keeps to the smallest.
MAX_SEGMENTS = 1024
MAX_BATCH, MAX_HEADS, MAX_TOKENS, MAX_HEAD_DIM = 2 * 2**20, 256, 2**20, 768


class Segment(NamedTuple):
    """Queries and keys that attend to each other: one TND segment, or a whole dense batch."""

    queries: slice
    keys: slice

    @property
    def sizes(self) -> tuple[int, int]:
        return self.queries.stop - self.queries.start, self.keys.stop - self.keys.start


class Shapes:
    """Checks q, k and v against their layout, and converts tensors to and from `[B, N, S, D]`."""

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, head_num: int, input_layout: str) -> None:
        # The real operator tests for "TND" before it folds the case, so "tnd" never reaches the varlen kernel.
        self.packed = input_layout == "TND"
        self.layout = input_layout.upper()
        require(self.packed or self.layout in ("BNSD", "BSND", "BSH", "SBH"), f"unsupported layout {input_layout!r}")
        tensors = query, key, value
        require(all(x.dim() == len(self.layout) for x in tensors), f"{self.layout} takes {len(self.layout)}-D tensors")
        require(all(x.device.type == "cpu" for x in tensors), "the emulator takes CPU tensors")
        require(query.dtype in FLOATS, f"unsupported dtype {query.dtype}")
        require(query.dtype == key.dtype == value.dtype, "query, key and value must have one dtype")
        require(all(x.numel() for x in tensors), "no dimension may be 0")
        require(1 <= head_num <= MAX_HEADS, f"head_num must be in 1..{MAX_HEADS}, got {head_num}")
        self.heads = head_num
        self.kv_heads = self._count_kv_heads(query, key, value)
        q, k, v = self.to_bnsd(query, self.heads), self.to_bnsd(key, self.kv_heads), self.to_bnsd(value, self.kv_heads)
        require(q.shape[1] == head_num, f"head_num is {head_num}, but query has {q.shape[1]} heads")
        require(head_num % self.kv_heads == 0, f"head_num {head_num} is no multiple of {self.kv_heads} key heads")
        require(k.shape[:3] == v.shape[:3] and q.shape[0] == k.shape[0], "query, key and value shapes disagree")
        require(MAX_HEAD_DIM >= q.shape[3] == k.shape[3] >= v.shape[3], f"need {MAX_HEAD_DIM} >= Dq = Dk >= Dv")
        self.batch, self.q_len, self.k_len = q.shape[0], q.shape[2], k.shape[2]
        require(self.batch <= MAX_BATCH and max(self.q_len, self.k_len) <= MAX_TOKENS, "batch or length over the limit")

    def _count_kv_heads(self, query: Tensor, key: Tensor, value: Tensor) -> int:
        if "N" in self.layout:
            return key.shape[self.layout.index("N")]
        head_dim, rest = divmod(query.shape[2], self.heads)
        require(not rest and key.shape[2] % head_dim == 0, "H of query and key must be multiples of the head size")
        require(value.shape[2] % (key.shape[2] // head_dim) == 0, "H of value must be a multiple of the key heads")
        return key.shape[2] // head_dim

    def to_bnsd(self, x: Tensor, heads: int) -> Tensor:
        if self.packed:
            return x.transpose(0, 1)[None]
        if self.layout == "SBH":
            return x.unflatten(2, (heads, -1)).permute(1, 2, 0, 3)
        if self.layout == "BSH":
            x = x.unflatten(2, (heads, -1))
        return x if self.layout == "BNSD" else x.transpose(1, 2)

    def from_bnsd(self, x: Tensor) -> Tensor:
        if self.packed:
            x = x[0].transpose(0, 1)
        elif self.layout == "SBH":
            x = x.permute(2, 0, 1, 3).flatten(2)
        elif self.layout != "BNSD":
            x = x.transpose(1, 2).flatten(2) if self.layout == "BSH" else x.transpose(1, 2)
        return x.contiguous()

    def segments(self, q_ends: Sequence[int] | None, k_ends: Sequence[int] | None) -> list[Segment]:
        for ends in q_ends, k_ends:
            is_list = isinstance(ends, list | tuple) and all(isinstance(end, int) for end in ends)
            require(ends is None or is_list, "actual_seq_qlen and actual_seq_kvlen must be lists of ints")
        if not self.packed:
            require(not q_ends and not k_ends, "length lists select the varlen kernel, which needs the TND layout")
            return [Segment(slice(0, self.q_len), slice(0, self.k_len))]
        q_ends, k_ends = list(q_ends or ()), list(k_ends or ())
        require(q_ends and len(q_ends) == len(k_ends), "TND needs actual_seq_qlen and actual_seq_kvlen, equally long")
        require(len(q_ends) <= MAX_SEGMENTS, f"{len(q_ends)} segments, but the limit is {MAX_SEGMENTS}")
        require(min(q_ends + k_ends) >= 0, "lengths must not be negative")
        q_runs, k_runs = _runs(q_ends), _runs(k_ends)
        q_total, k_total = q_runs[-1].stop, k_runs[-1].stop
        require(q_total <= self.q_len and k_total <= self.k_len, "the lengths sum to more than T")
        complete = q_total == self.q_len or k_total == self.k_len
        require(complete or q_ends[-1] == k_ends[-1] == 0, "the lengths sum to less than T")
        return [Segment(*runs) for runs in zip(q_runs, k_runs, strict=True)]

    def statistics_shape(self) -> tuple[int, ...]:
        return (self.q_len, self.heads, LANES) if self.packed else (self.batch, self.heads, self.q_len, LANES)

    def statistics_of(self, buffer: Tensor, segment: Segment, softmax_layout: str) -> Tensor:
        """A segment's `[B, N, L, 8]` view of a contiguous statistics buffer."""
        if not self.packed:
            return buffer
        rows = buffer[segment.queries]
        # In the default order a segment's rows hold [N, L, 8], whatever their shape says.
        return (rows.transpose(0, 1) if softmax_layout == "TND" else rows.view(self.heads, -1, LANES))[None]


def _runs(ends: list[int]) -> list[slice]:
    """An offset that decreases is read as an empty segment, without complaint."""
    runs, start = [], 0
    for previous, end in zip([0, *ends], ends, strict=False):
        runs.append(slice(start, start + max(end - previous, 0)))
        start = runs[-1].stop
    return runs
