"""SwiGLU: `silu(gate) * up`."""

from mm_fsdp_ops.ops.tokenwise import declare

OPERATOR = declare(__name__, with_liger=True)
