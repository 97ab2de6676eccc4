"""The one call at startup."""

from mm_fsdp_ops import settings
from mm_fsdp_ops.backends.registry import require_backend
from mm_fsdp_ops.patches import transformers_forward, transformers_registry
from mm_fsdp_ops.patching import MANAGER, Patch, PatchHandle


def apply_transformers_attention_patch(backend: str = "auto", strict: bool = False) -> PatchHandle:
    """Make `flash_attention_2`, `_3` and `_4` run through this package, with or without flash-attn.

    `backend` is `auto`, `npu`, `flash-attn`, `torch` or `npu-emulated`; one that cannot run here raises now. With
    `strict`, a call that no fused kernel can run raises and does not take the fallback.

    The handle has `undo()` and is a context manager. A repeat with the same settings changes nothing, and neither
    does undoing it.
    """
    require_backend(backend)
    chosen = settings.Settings(backend, bool(strict))
    return MANAGER.apply(
        [
            Patch("settings", lambda editor: editor.set(settings, "active", chosen), settings=chosen),
            Patch("transformers.functions", transformers_registry.install_functions, ("settings",)),
            Patch("transformers.loading", transformers_registry.install_loading, ("transformers.functions",)),
            Patch("transformers.forward", transformers_forward.install, ("transformers.loading",)),
        ]
    )
