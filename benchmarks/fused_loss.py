"""The head and its loss on Qwen's vocabulary: time beside stock and torch's own chunked loss, and memory.

python benchmarks/fused_loss.py

The memory is what forward and backward add, less the gradients of the weight and of the hidden states.
"""

from functools import partial

import torch
from targets import Target, conclude, peak_bytes

from mm_fsdp_ops.bench.timing import interleave, ratio
from mm_fsdp_ops.checks.environment import describe_device
from mm_fsdp_ops.ops import REGISTRY
from mm_fsdp_ops.ops.loss import cases
from mm_fsdp_ops.ops.tokenwise.suite import Draw, both_passes
from mm_fsdp_ops.sequence.documents import IGNORED

DEVICE = REGISTRY.device_for("auto")
ON_CPU = DEVICE.type == "cpu"
DTYPE, WIDTH, TIMED_TOKENS = (torch.float32, 512, 1024) if ON_CPU else (torch.bfloat16, 4096, 8192)
MEMORY_WIDTH = 16 if ON_CPU else WIDTH
"""No tile grows with the width, and a narrow head keeps 81,920 tokens within minutes on a CPU."""
OURS, STOCK = partial(cases.summed, cases.deferred_linear), partial(cases.summed, torch.nn.functional.linear)
ONE = torch.ones(())


def times(masked: bool) -> list[Target]:
    arguments = cases.head(Draw(DTYPE, DEVICE), TIMED_TOKENS, WIDTH, cases.VOCABULARY, masked=False)
    arguments[2][: TIMED_TOKENS // 2 * masked] = IGNORED
    functions = {"ours": OURS, "stock": STOCK, "linear_cross_entropy": cases.torchs_own()}
    runs = {name: partial(both_passes, x, arguments, ONE) for name, x in functions.items() if callable(x)}
    samples = interleave(runs, 2 if ON_CPU else 10, DEVICE, "loss")
    labels = "half of the labels" if masked else "all labels"
    bounds = {name: 1.7 if masked and name == "stock" else 1 for name in runs if name != "ours"}
    return [Target(f"{labels}: speed-up on {x}", ratio(samples[x], samples["ours"]), bounds[x]) for x in bounds]


def gibibytes(function: partial, tokens: int, dtype: torch.dtype = DTYPE) -> float:
    x, weight, _ = arguments = cases.head(Draw(dtype, DEVICE), tokens, MEMORY_WIDTH, cases.VOCABULARY, masked=False)
    return (peak_bytes(partial(both_passes, function, arguments, ONE), DEVICE) - x.nbytes - weight.nbytes) / 2**30


if __name__ == "__main__":
    targets = [*times(masked=False), *times(masked=True)]
    targets += [Target(f"GiB, {tokens} tokens", gibibytes(OURS, tokens), most=1) for tokens in (8192, 81920)]
    targets.append(Target("GiB, stock, 1024 tokens", gibibytes(STOCK, 1024)))
    conclude(f"{describe_device(DEVICE)}; {cases.VOCABULARY} words, {DTYPE}", targets)
