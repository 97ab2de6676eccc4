"""RMSNorm: `x / sqrt(mean(x²) + epsilon) * gamma`, over the last dimension."""

from mm_fsdp_ops.ops.tokenwise import declare

OPERATOR = declare(__name__, with_liger=True)
