"""What the fork server imports once, so that each rank starts in milliseconds."""

import ctypes
import gc
import sys

import torch.distributed.checkpoint  # noqa: F401
import transformers.trainer  # noqa: F401

import mm_fsdp_ops as mm
from mm_fsdp_ops.bench import plots, suite  # noqa: F401
from mm_fsdp_ops.checks import verify  # noqa: F401
from ut import models

for name in mm.__all__:
    getattr(mm, name)
mm.apply_transformers_attention_patch().undo()
for family in "llama", "qwen3", "gpt_oss":
    models.model_class(family)

# Page faults are most of what a small rank costs. A collection would copy every page that it shares with this server,
# and malloc would map and unmap each tensor.
gc.freeze()
if sys.platform == "linux":
    for parameter in -1, -3:  # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD
        ctypes.CDLL(None).mallopt(parameter, 2**25)
