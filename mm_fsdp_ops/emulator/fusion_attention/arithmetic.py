"""What the two operators compute, one segment at a time, in fp32."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.emulator.fusion_attention.masks import Sparsity
from mm_fsdp_ops.emulator.fusion_attention.shapes import Segment, Shapes
from mm_fsdp_ops.emulator.kernel import require

FLT_MAX = torch.finfo(torch.float32).max


@dataclass
class Computation:
    """The checked arguments that the forward and the grad operator share."""

    shapes: Shapes
    sparsity: Sparsity
    scale: float
    keep_prob: float
    inner_precise: int
    softmax_layout: str
    seed: int

    def forward(self, query: Tensor, key: Tensor, value: Tensor, pse: Tensor | None, sink: Tensor | None) -> Any:
        q, k, v = self._per_query_head(query, key, value)
        # The real buffers are not cleared, so tokens outside every segment hold anything.
        out = q.new_full((*q.shape[:3], v.shape[3]), torch.nan)
        maxima, sums = (q.new_full(self.shapes.statistics_shape(), torch.nan) for _ in range(2))
        for segment, scores, kept, zeroed, undefined in self._scores(q, k, pse):
            top = scores.amax(-1, keepdim=True)
            if sink is not None:
                top = torch.maximum(top, sink.view(-1, 1, 1))
            weights = (scores - top).exp()
            total = weights.sum(-1, keepdim=True)
            if sink is not None:
                total = total + (sink.view(-1, 1, 1) - top).exp()
            results = (weights / total * kept) @ v[:, :, segment.keys], top, total
            targets = out[:, :, segment.queries], *(self._statistics(x, segment) for x in (maxima, sums))
            for target, result, fill in zip(targets, results, (0.0, -FLT_MAX, FLT_MAX), strict=True):
                target.copy_(result.masked_fill(zeroed, fill).masked_fill(undefined, torch.nan))
        return self.shapes.from_bnsd(out).to(query.dtype), maxima, sums

    def backward(
        self,
        tensors: tuple[Tensor, Tensor, Tensor],
        dy: Tensor,
        attention_in: Tensor,
        statistics: tuple[Tensor, Tensor],
        pse: Tensor | None,
        sink: Tensor | None,
    ) -> Any:
        """Trusts the statistics and output that it is handed, as a ring needs it to."""
        shapes, dtype = self.shapes, dy.dtype
        q, k, v = self._per_query_head(*tensors)
        dout, out = (shapes.to_bnsd(x, shapes.heads).float() for x in (dy, attention_in))
        require(dout.shape == out.shape == (*q.shape[:3], v.shape[3]), "dy and attention_in must match the output")
        dq, dk, dv = (torch.full_like(x, torch.nan) for x in (q, k, v))
        dpse, dsink = None, q.new_zeros(0 if sink is None else shapes.heads)
        for segment, scores, kept, zeroed, undefined in self._scores(q, k, pse):
            rows, keys = segment
            top, total = (self._statistics(x.contiguous(), segment) for x in statistics)
            for lanes in top, total:
                require(torch.allclose(lanes, lanes[..., :1], 0, 0, True), "the 8 lanes of a statistic must be equal")
            top, total = top[..., :1], total[..., :1]
            probs = ((scores - top).exp() / total).masked_fill(zeroed, 0).masked_fill(undefined, torch.nan)
            delta = (dout[:, :, rows] * out[:, :, rows]).sum(-1, keepdim=True)
            dscores = probs * (dout[:, :, rows] @ v[:, :, keys].mT * kept - delta) * self.scale
            dq[:, :, rows] = dscores @ k[:, :, keys]
            dk[:, :, keys] = dscores.mT @ q[:, :, rows]
            dv[:, :, keys] = (probs * kept).mT @ dout[:, :, rows]
            if sink is not None:
                dsink -= ((sink.view(-1, 1, 1) - top).exp() / total * delta).masked_fill(zeroed, 0).sum((0, 2, 3))
            if pse is not None:
                # The vendor's sources do not say what the gradient of a compressed bias is.
                full = not shapes.packed and pse.shape[2] in (1, shapes.q_len)
                dpse = dscores.sum_to_size(pse.shape).to(dtype) if full else torch.full_like(pse, torch.nan)
        dk, dv = (x.unflatten(1, (shapes.kv_heads, -1)).sum(2) for x in (dk, dv))
        return *(shapes.from_bnsd(x).to(dtype) for x in (dq, dk, dv)), dpse, dsink

    def _per_query_head(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        shapes = self.shapes
        group = shapes.heads // shapes.kv_heads
        k, v = (shapes.to_bnsd(x, shapes.kv_heads).float().repeat_interleave(group, 1) for x in (key, value))
        return shapes.to_bnsd(query, shapes.heads).float(), k, v

    def _statistics(self, buffer: Tensor, segment: Segment) -> Tensor:
        return self.shapes.statistics_of(buffer, segment, self.softmax_layout)

    def _scores(
        self, q: Tensor, k: Tensor, pse: Tensor | None
    ) -> Iterator[tuple[Segment, Tensor, Any, Tensor, Tensor]]:
        """Each segment's masked scores, its dropout factors, its zeroed rows and its undefined rows."""
        generator = torch.Generator().manual_seed(self.seed)
        for index, segment in enumerate(self.sparsity.segments):
            if not all(segment.sizes):
                require(pse is None, "pse does not go with an empty segment")
                continue
            visible, implied_empty, undefined = self.sparsity.visible(index)
            scores = q[:, :, segment.queries] @ k[:, :, segment.keys].mT
            if pse is not None:
                scores = scores + self._bias(pse, index)  # Before the scale, unlike most libraries.
            kept: Tensor | float = 1.0
            if self.keep_prob < 1:
                kept = (torch.rand(scores.shape, generator=generator) < self.keep_prob) / self.keep_prob
            empty = ~visible.any(-1, keepdim=True)
            if self.inner_precise != 2 and not implied_empty.any():
                undefined = undefined | empty
            yield segment, (scores * self.scale).masked_fill(~visible, -torch.inf), kept, empty, undefined

    def _bias(self, pse: Tensor, index: int) -> Tensor:
        shapes, sparsity = self.shapes, self.sparsity
        q_len, k_len = sparsity.segments[index].sizes
        sequences = len(sparsity.segments) if shapes.packed else shapes.batch
        require(pse.dim() == 4 and pse.shape[0] in (1, sequences) and pse.shape[1] == shapes.heads, "bad pse shape")
        plain = pse.shape[2:] == (q_len, k_len) or pse.shape == (sequences, shapes.heads, 1, k_len)
        if plain and not shapes.packed:
            return pse.float()
        causal = sparsity.mask is not None and sparsity.mode in (0, 2, 3) and q_len == k_len
        long_enough = shapes.packed or q_len > 1024
        require(causal and long_enough and pse.shape[2] == 1024 and pse.shape[3] >= k_len, "bad pse shape")
        # Compressed ALiBi depends on the distance alone, so its last row holds every value.
        last_row = (pse[index % len(pse)][None] if shapes.packed else pse)[:, :, -1].float()
        distance = (torch.arange(q_len)[:, None] - torch.arange(k_len)).clamp_min(0)
        return last_row[:, :, pse.shape[3] - 1 - distance]
