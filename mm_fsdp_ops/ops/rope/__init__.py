"""Rotary embedding: `x * cos + turned(x) * sin`, where each pair `(a, b)` of channels turns into `(-b, a)`.

Liger's kernel is not used. It overwrites its input, and reads only the first half of the tables.
"""

from mm_fsdp_ops.ops.tokenwise import declare

OPERATOR = declare(__name__, with_liger=False)
