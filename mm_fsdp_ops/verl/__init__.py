"""An engine for verl. Hydra imports this package when a setting names its `EngineConfig`, which registers the engine.

Ray's workers import it in the same way, or when they unpickle that config.
"""

from mm_fsdp_ops.verl.hooks import require_hooks

require_hooks()

from mm_fsdp_ops.verl import engine  # noqa: E402
from mm_fsdp_ops.verl.config import EngineConfig  # noqa: E402

__all__ = ["EngineConfig", "engine"]
