"""What the fork server imports once, so that each rank starts in milliseconds."""

import torch.distributed.checkpoint  # noqa: F401
import transformers.trainer  # noqa: F401

import mm_fsdp_ops as mm
from ut import models

for name in mm.__all__:
    getattr(mm, name)
mm.apply_transformers_attention_patch().undo()
for family in "llama", "qwen3", "gpt_oss":
    models.model_class(family)
