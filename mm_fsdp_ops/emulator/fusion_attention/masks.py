"""The operators' sparse modes: which keys a query sees, and what happens when it sees none."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mm_fsdp_ops.emulator.fusion_attention.shapes import Segment, Shapes
from mm_fsdp_ops.emulator.kernel import require


@functools.cache
def _compressed(with_prefix: bool) -> Tensor:
    causal = torch.arange(2048)[None] > torch.arange(2048)[:, None]
    return torch.cat([causal, (torch.arange(2048) >= 1024).expand(1024, -1)]) if with_prefix else causal


@dataclass
class Sparsity:
    shapes: Shapes
    segments: list[Segment]
    mask: Tensor | None
    mode: int
    pre: int
    following: int
    prefix: Sequence[int] | None

    def __post_init__(self) -> None:
        shapes, mask, mode = self.shapes, self.mask, self.mode
        require(mode in range(9), f"sparse_mode must be in 0..8, got {mode}")
        if mask is None:
            return
        require(mask.dtype in (torch.bool, torch.uint8), f"atten_mask must be bool or uint8, got {mask.dtype}")
        mask = self.mask = mask.bool()
        require(mode not in ((5,) if shapes.packed else (7, 8)), f"sparse_mode {mode} does not take {shapes.layout}")
        if mode in (0, 1, 5):
            square = tuple(max(sizes) for sizes in zip(*(segment.sizes for segment in self.segments), strict=True))
            leading: list[tuple[int, ...]] = [] if shapes.packed else [(shapes.batch, 1), (shapes.batch, shapes.heads)]
            if mode != 5:
                leading += [()] if shapes.packed else [(), (1, 1)]
            allowed = [(*dims, *square) for dims in leading]
            require(tuple(mask.shape) in allowed, f"atten_mask is {tuple(mask.shape)}, expected one of {allowed}")
        else:
            expected = _compressed(mode == 6)
            require(mask.shape == expected.shape, f"sparse_mode {mode} needs a {tuple(expected.shape)} atten_mask")
            require(torch.equal(mask, expected), "the compressed mask must be True strictly above the diagonal")
        if mode in (5, 6):
            count = len(self.segments) if shapes.packed else shapes.batch
            require(self.prefix is not None and len(self.prefix) == count, "prefix needs one length for each sequence")
            require(mode == 6 or count <= 32, "sparse_mode 5 takes at most 32 sequences")
        if mode == 4:
            require(self.pre + self.following >= 0, "the band is empty")
            require(self.pre >= 0 or not shapes.packed, "TND needs pre_tockens >= 0")
        require(mode != 0 or not shapes.packed or self.following >= 0, "TND needs next_tockens >= 0")

    def visible(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        """For one segment: the visible keys, the rows that the arguments leave empty, and the undefined rows."""
        q_len, k_len = self.segments[index].sizes
        never = torch.zeros(1, 1, dtype=torch.bool)
        if self.mask is None:  # The mode and both bounds are ignored, in silence.
            return ~never, never, never
        by_rule = self._rule(index)
        implied_empty = ~by_rule.any(-1, keepdim=True)
        if self.mode == 4:
            require(by_rule.any(), "the band is empty")
        visible, undefined = by_rule, never
        if self.mode in (0, 1, 5):
            visible = ~self.mask[..., :q_len, :k_len]
            # The rule only lets the kernel skip tiles, so keys outside it count or not by the tile size.
            undefined = (visible & ~by_rule).any(-1, keepdim=True)
        if self.shapes.packed:
            require(visible.any(-1).all() and not implied_empty.any(), "TND does not take a query that sees no key")
        return visible, implied_empty, undefined

    def _rule(self, index: int) -> Tensor:
        q_len, k_len = self.segments[index].sizes
        ahead = torch.arange(k_len) - torch.arange(q_len)[:, None]
        mode = self.mode
        if mode in (7, 8):
            filled = [i for i, segment in enumerate(self.segments) if segment.sizes[0]]
            if index == filled[-1 if mode == 7 else 0]:
                require(self.pre >= k_len and (mode == 8 or self.following <= 0), f"bad band for sparse_mode {mode}")
                mode = 4
            else:
                mode = 3 if mode == 7 else 2
        if mode >= 3:
            ahead = ahead - (k_len - q_len)
        if mode in (0, 4):
            return (ahead >= -self.pre) & (ahead <= self.following)
        if mode == 1:
            return torch.ones_like(ahead, dtype=torch.bool)
        if mode in (5, 6) and self.prefix is not None:
            prefix = torch.tensor([self.prefix[index]] if self.shapes.packed else self.prefix)
            require(max(0, k_len - q_len) <= prefix.min() and prefix.max() <= k_len, "prefix is out of range")
            return (ahead <= 0) | (torch.arange(k_len) < prefix.view(-1, 1, 1, 1))
        return ahead <= 0
