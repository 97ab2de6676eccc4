"""The loss's part of `doctor`, `verify` and `bench`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.core.registry import TORCH
from mm_fsdp_ops.distributed.state import ParallelState
from mm_fsdp_ops.ops.loss import tiles
from mm_fsdp_ops.ops.loss.deferred import DeferredLogits, LogitsTape
from mm_fsdp_ops.ops.race import OURS, Race
from mm_fsdp_ops.ops.tokenwise.kernel import import_liger
from mm_fsdp_ops.ops.tokenwise.suite import Draw, compare, is_raced, race_of
from mm_fsdp_ops.ops.verification import DTYPES, Check, Feature
from mm_fsdp_ops.ops.workloads import Workload
from mm_fsdp_ops.sequence.documents import IGNORED

VOCABULARY = 151936
"""Qwen's. It is past the 65,535 at which some of Ascend's matrix products stop."""
RACED_TOKENS, RACED_ON_CPU = 4096, 8192
"""The most tokens in the race, and its vocabulary on a CPU. The stock contender holds all their logits."""


def deferred_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return DeferredLogits.of_linear(x, weight, bias, LogitsTape())


def summed(linear: Callable[..., Tensor], x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    logits = linear(x, weight)
    return functional.cross_entropy(logits.float() if x.itemsize < 4 else logits, targets, reduction="sum")


def capped(linear: Callable[..., Tensor], x: Tensor, weight: Tensor, targets: Tensor, bias: Tensor) -> Tensor:
    return functional.cross_entropy((linear(x, weight, bias) / 3).tanh() * 3, targets, reduction="none")


def with_entropy(linear: Callable[..., Tensor], x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    logits = linear(x, weight)
    if isinstance(logits, DeferredLogits):
        return torch.stack(tiles.log_probs(logits.formula, targets, IGNORED, entropy=True))  # type: ignore[arg-type]
    entropies = torch.special.entr(logits.softmax(-1)).sum(-1) * (targets != IGNORED)
    return torch.stack([-functional.cross_entropy(logits, targets, reduction="none"), entropies])


def head(draw: Draw, tokens: int, width: int, words: int, masked: bool = True) -> tuple[Any, ...]:
    targets = torch.randint(words, (tokens,), generator=torch.Generator().manual_seed(0))
    if masked:
        targets[::3] = IGNORED
    return draw(tokens, width), draw(words, width, scale=width**-0.5), targets.to(draw.device)


CASES: dict[str, tuple[Callable[..., Tensor], Callable[[Draw], tuple[Any, ...]]]] = {
    "summed": (summed, lambda draw: head(draw, 50, 32, 301)),
    "bias and softcap": (capped, lambda draw: (*head(draw, 50, 32, 301), draw(301))),
    "with entropy": (with_entropy, lambda draw: head(draw, 50, 32, 301)),
}


def features(backend: str, device: torch.device) -> Iterator[Feature]:
    yield Feature("cross entropy with no logits", True, TORCH, "torch, in tiles")


def checks(backend: str, device: torch.device, states: Sequence[ParallelState]) -> Iterator[Check]:
    def check(function: Any, case: Any, dtype: torch.dtype, tile: int, tokens: int) -> float:
        with mock.patch.multiple(tiles, TILE_LOGITS=tile, BACKWARD_TOKENS=tokens):
            arguments = case(Draw(dtype, device))
            return compare(partial(function, deferred_linear), partial(function, functional.linear), arguments)

    for dtype in DTYPES[device.type]:
        group = f"loss, {str(dtype).removeprefix('torch.')}"
        for name, case in CASES.items():
            yield Check(group, f"{name}, in many tiles", partial(check, *case, dtype, 2000, 16))
        wide = partial(head, tokens=12, width=16, words=VOCABULARY)
        yield Check(group, f"{VOCABULARY} words", partial(check, summed, wide, dtype, tiles.TILE_LOGITS, 16))


def race(workload: Workload, backend: str, states: Sequence[ParallelState]) -> Race | None:
    if not is_raced(workload, states):
        return None
    words = RACED_ON_CPU if workload.device.type == "cpu" else VOCABULARY
    sizes = min(sum(workload.lengths), RACED_TOKENS), min(workload.heads.query * workload.heads.dim, 4096), words
    functions: dict[str, Any] = {OURS: partial(summed, deferred_linear), "torch's linear_cross_entropy": torchs_own()}
    if workload.device.type == "cuda":
        functions["liger"] = _ligers()
    arguments = head(Draw(workload.dtype, workload.device), *sizes, masked=False)
    return race_of(functions, partial(summed, functional.linear), arguments)


def torchs_own() -> Callable[..., Tensor] | str:
    if not hasattr(functional, "linear_cross_entropy"):
        return "it came with torch 2.13"
    options = torch.nn.LinearCrossEntropyOptions()  # With none, it holds the logits whole.
    return partial(functional.linear_cross_entropy, reduction="sum", options=options)


def _ligers() -> Callable[..., Tensor] | str:
    try:
        function = import_liger("fused_linear_cross_entropy").LigerFusedLinearCrossEntropyFunction
    except UnsupportedError as error:
        return str(error)
    return lambda x, weight, targets: function.apply(x, weight, targets, None, None, IGNORED, 0.0, 0.0, "sum")[0]
