"""The cross entropy of a head's logits, with no `[tokens, vocabulary]` tensor.

`deferred` stands in for the logits and notes what the model does to them, as a `formula`. `tiles` then computes that a
tile at a time. It is plain torch on every device: Ascend's `npu_cross_entropy_loss` would need the logits whole.
"""

from mm_fsdp_ops.core.registry import Operator

OPERATOR = Operator(
    name="loss",
    kernels={},
    features=f"{__name__}.cases:features",
    checks=f"{__name__}.cases:checks",
    races=f"{__name__}.cases:race",
)
