"""What the NPU backend assumes of the vendor's operators and their sources leave open, each tried on its own.

A probe calls the raw operators. It runs once on the device and once on the emulator, and the two must agree.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops import emulator
from mm_fsdp_ops.ops.attention.kernels.npu import (
    BAND,
    BOTTOM_RIGHT_CAUSAL,
    MAX_BACKWARD_HEAD_DIM,
    MAX_SEGMENTS,
    UNBOUNDED,
    WHOLE_MASK,
    compressed_mask,
)
from mm_fsdp_ops.ops.verification import assert_close, require

HEADS, KV_HEADS, DTYPE, TOLERANCE = 4, 2, torch.float16, 1e-2


class Operands:
    """Seeded tensors on one side's device, and that side's operators. Lists of lengths mean TND, and numbers BNSD."""

    def __init__(
        self,
        side: tuple[Any, torch.device],
        queries: int | Sequence[int],
        keys: int | Sequence[int] | None = None,
        dims: tuple[int, int] = (64, 64),
        **keywords: Any,
    ) -> None:
        self.operators, self.device = side
        self.layout, self.keywords = "BNSD" if isinstance(queries, int) else "TND", keywords
        keys, generator = keys or queries, torch.Generator().manual_seed(0)
        if keywords.get("sparse_mode") in (BOTTOM_RIGHT_CAUSAL, BAND):
            keywords["atten_mask"] = compressed_mask(self.device)
        if not isinstance(queries, int) and not isinstance(keys, int):
            for name, lengths in ("actual_seq_qlen", queries), ("actual_seq_kvlen", keys):
                keywords[name] = list(itertools.accumulate(lengths))

        def draw(tokens: int | Sequence[int], heads: int, width: int) -> Tensor:
            shape = (1, heads, tokens, width) if isinstance(tokens, int) else (sum(tokens), heads, width)
            return torch.randn(shape, generator=generator).to(self.device, DTYPE)

        self.q, self.dy = draw(queries, HEADS, dims[0]), draw(queries, HEADS, dims[1])
        self.k, self.v = draw(keys, KV_HEADS, dims[0]), draw(keys, KV_HEADS, dims[1])
        self.scale = dims[0] ** -0.5

    def forward(self) -> tuple[Tensor, Tensor, dict[str, int]]:
        """The output, the LSE in the operator's own order, and the dropout state."""
        out, maxima, sums, _, *state = self.operators.npu_fusion_attention(
            self.q, self.k, self.v, HEADS, self.layout, scale=self.scale, **self.keywords
        )
        return out, maxima + sums.log(), dict(zip(("seed", "offset", "numels"), state, strict=True))

    def backward(self, out: Tensor, lse: Tensor, state: dict[str, int]) -> list[Tensor]:
        statistics = {"softmax_max": lse, "softmax_sum": torch.ones_like(lse), "attention_in": out}
        operands = self.q, self.k, self.v, self.dy, HEADS, self.layout
        grad = self.operators.npu_fusion_attention_grad
        return list(grad(*operands, scale_value=self.scale, **statistics, **self.keywords, **state)[:3])

    def both(self) -> list[Tensor]:
        out, lse, state = self.forward()
        return [out, *self.backward(out, lse, state)]


Side = tuple[Any, torch.device]


def _foreign_statistics(x: Operands) -> list[Tensor]:
    """As if other keys, or a sink, had taken part of each query's weight."""
    out, lse, state = x.forward()
    return x.backward(out * 0.5 + x.dy * 0.25, lse + 0.7, state)


def _strided(side: Side) -> list[Tensor]:
    x = Operands(side, 100, sparse_mode=BOTTOM_RIGHT_CAUSAL)
    x.q, x.k, x.v, x.dy = (t.transpose(1, 2).contiguous().transpose(1, 2) for t in (x.q, x.k, x.v, x.dy))
    return x.both()


def _whole_mask(side: Side) -> list[Tensor]:
    hidden = (torch.arange(50)[:, None] + torch.arange(70)) % 3 == 0
    return Operands(side, 50, 70, sparse_mode=WHOLE_MASK, atten_mask=hidden[None, None].to(side[1])).both()


def _dropout(side: Side) -> list[Tensor]:
    """The bits differ between the sides. But with the identity as V the output is the kept weights, which give dV."""
    x = Operands(side, 64, keep_prob=0.5)
    x.v = torch.eye(64, dtype=DTYPE, device=x.device).expand_as(x.v).contiguous()
    out, _, _, dv = x.both()
    require(0.45 < (out == 0).float().mean() < 0.55, "keep_prob=0.5 did not drop half of the weights")
    assert_close(dv, (out.float().mT @ x.dy.float()).unflatten(1, (KV_HEADS, -1)).sum(2), TOLERANCE, "dv")
    return []


def _repeatable(side: Side) -> list[Tensor]:
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (Operands(side, [700, 300], sparse_mode=BOTTOM_RIGHT_CAUSAL).both() for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(before)
    require(all(map(torch.equal, first, second)), "two runs differ")
    return []


def _merge(side: Side) -> list[Tensor]:
    """The vendor publishes these kernels for Ascend 950 alone. An LSE starts at -inf, and may pass exp's range."""
    pairs = torch.tensor([[-torch.inf, 3.0], [-torch.inf, -200.0], [200.0, 199.0], [-200.0, -199.0], [-90.0, 90.0]])
    first, second = pairs.to(side[1]).unbind(1)
    return [torch.logaddexp(first, second) - second, (second - first).sigmoid_()]


def _band(before: int, after: int, packed: bool) -> Callable[[Side], list[Tensor]]:
    lengths: Any = ([150, 40], [200, 90]) if packed else (150, 200)
    return lambda side: Operands(side, *lengths, sparse_mode=BAND, pre_tockens=before, next_tockens=after).both()


CAUSAL: dict[str, Any] = {"sparse_mode": BOTTOM_RIGHT_CAUSAL}
ASSUMPTIONS: dict[str, Callable[[Side], list[Tensor]]] = {
    "max + log(sum) is the LSE of the scaled scores, in 8 equal lanes": lambda s: [*Operands(s, 100).forward()[:2]],
    "TND statistics lie in one [heads, length] block for each segment": lambda s: [
        Operands(s, [5, 130, 33]).forward()[1]
    ],
    "the grad takes max = LSE and sum = 1": lambda s: Operands(s, 100).both(),
    "the grad uses the statistics and output that it is handed": lambda s: _foreign_statistics(Operands(s, 100, 60)),
    "so does the TND grad": lambda s: _foreign_statistics(Operands(s, [5, 130], [70, 9])),
    "mode 3 is causal from the bottom right": lambda s: Operands(s, 60, 150, **CAUSAL).both(),
    "TND mode 3 is causal in each segment": lambda s: Operands(s, [1, 60, 130], [9, 60, 200], **CAUSAL).both(),
    "the 2048 x 2048 mask serves longer rows": lambda s: Operands(s, 128, 2500, **CAUSAL).both(),
    "mode 4 is a band from the bottom right": _band(49, 0, packed=False),
    "TND mode 4 is a band in each segment": _band(49, 0, packed=True),
    "a band may be open on the right": _band(20, UNBOUNDED, packed=True),
    "a band may be open on the left": _band(UNBOUNDED, 7, packed=True),
    "mode 1 follows a whole mask, where True hides": _whole_mask,
    f"a call takes {MAX_SEGMENTS} segments": lambda s: Operands(s, [2, 1] * (MAX_SEGMENTS // 2)).both(),
    f"a head may have {MAX_BACKWARD_HEAD_DIM} channels": lambda s: Operands(
        s, [9, 30], dims=(MAX_BACKWARD_HEAD_DIM,) * 2
    ).both(),
    "a head needs no alignment, and V may be narrower": lambda s: Operands(s, [4, 6], dims=(72, 36)).both(),
    "inputs may be strided": _strided,
    "the grad repeats the forward's dropout from its seed": _dropout,
    "the grad is repeatable under use_deterministic_algorithms": _repeatable,
    "logaddexp and sigmoid take infinities, and do not overflow": _merge,
}
SINKS = "a sink counts once in the output and the statistics"


def _sinks(side: Side) -> list[Tensor]:
    return [*Operands(side, 20, sink=torch.arange(float(HEADS), device=side[1])).forward()[:2]]


def assumptions(operators: Any, device: torch.device, sinks: bool) -> dict[str, Callable[[], float]]:
    """Each raises if the device disagrees. Native `sinks` are tried only where the backend uses them."""

    def compare(probe: Callable[[Side], list[Tensor]]) -> Callable[[], float]:
        def check() -> float:
            pairs = enumerate(zip(probe((operators, device)), probe((emulator, torch.device("cpu"))), strict=True))
            return max((assert_close(x, y, TOLERANCE, f"result {i}", floor=1.0) for i, (x, y) in pairs), default=0.0)

        return check

    return {name: compare(probe) for name, probe in (ASSUMPTIONS | ({SINKS: _sinks} if sinks else {})).items()}
