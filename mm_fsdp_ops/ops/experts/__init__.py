"""A mixture of experts: sort the tokens by expert, run each expert's MLP, and add up each token's results."""

from mm_fsdp_ops.ops.tokenwise import declare

OPERATOR = declare(__name__, with_liger=False)
