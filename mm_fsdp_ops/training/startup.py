"""The one call at startup."""

from collections.abc import Collection

from mm_fsdp_ops.core import settings
from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.core.patching import MANAGER, Patch, PatchHandle
from mm_fsdp_ops.core.registry import require_backend
from mm_fsdp_ops.patches.models import qwen_delta_net, qwen_vl
from mm_fsdp_ops.patches.transformers import forward as transformers_forward
from mm_fsdp_ops.patches.transformers import registration as transformers_registry


def apply_transformers_attention_patch(
    backend: str = "auto", strict: bool = False, *, skip_families: Collection[str] = ()
) -> PatchHandle:
    """Make `flash_attention_2`, `_3` and `_4` run through this package, with or without flash-attn.

    `backend` is `auto`, `npu`, `flash-attn`, `torch` or `npu-emulated`; one that cannot run here raises now. With
    `strict`, a call that no fused kernel can run raises and does not take the fallback. `skip_families`
    leaves out the hooks of model families, such as `qwen3_5`, that a new transformers has broken.

    The handle has `undo()` and is a context manager. A repeat with the same settings changes nothing, and neither
    does undoing it.
    """
    require_backend(backend)
    chosen = settings.Settings(backend, bool(strict))
    families = [*qwen_vl.patches(), *qwen_delta_net.patches()]
    known = sorted({family.name for family in (*qwen_vl.FAMILIES, *qwen_delta_net.TEXT_MODELS)})
    if not set(skip_families) <= set(known):
        raise InputError(f"skip_families is {skip_families!r}. Pass a list out of {', '.join(known)}.")
    return MANAGER.apply(
        [
            Patch("settings", lambda editor: editor.set(settings, "active", chosen), settings=chosen),
            Patch("transformers.functions", transformers_registry.install_functions, ("settings",)),
            Patch("transformers.loading", transformers_registry.install_loading, ("transformers.functions",)),
            Patch("transformers.forward", transformers_forward.install, ("transformers.loading",)),
            *(patch for patch in families if patch.name.partition(".")[0] not in skip_families),
        ]
    )
