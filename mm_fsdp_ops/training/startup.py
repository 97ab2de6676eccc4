"""The one call at startup."""

import functools
import pkgutil
from collections.abc import Collection

from mm_fsdp_ops.core import settings
from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.core.patching import MANAGER, Editor, Patch, PatchHandle, locate
from mm_fsdp_ops.exactness import guard
from mm_fsdp_ops.ops import REGISTRY
from mm_fsdp_ops.patches import models
from mm_fsdp_ops.patches.models import any_tower
from mm_fsdp_ops.patches.trainers import peers, verl_engines
from mm_fsdp_ops.patches.trainers.trl import generation_size
from mm_fsdp_ops.patches.transformers import (
    adapters,
    balancing,
    checkpointing,
    forward,
    heads,
    loss,
    mixers,
    neftune,
    refusals,
    registration,
    router_replay,
    shared_prefixes,
    sparse,
    stock_attention,
)

HOOKS_IN_ORDER = (
    *(refusals, stock_attention, adapters, peers, guard, shared_prefixes),
    *(checkpointing, loss, balancing, neftune, heads),
)
"""Each installs its hook round every model's forward. A family's hooks come after these."""


def apply_transformers_attention_patch(
    backend: str = "auto", strict: bool = False, *, skip_families: Collection[str] = ()
) -> PatchHandle:
    """Make `flash_attention_2`, `_3` and `_4` run through this package, with or without flash-attn.

    Call it once at startup, before loading a model.

    Args:
        backend: `auto`, `npu`, `flash-attn`, `liger`, `fla`, `trl`, `torch` or `npu-emulated`. `auto` goes by the
            tensors' device.
        strict: A call that no fused kernel can run raises, and does not take the fallback.
        skip_families: Model families, such as `qwen3_5`, whose hooks to leave out because a new transformers has
            broken them.

    Returns:
        A handle that has `undo()` and is a context manager. A second call with the same settings changes nothing, and
        returns a handle whose `undo()` does nothing.

    Raises:
        InputError: If the backend or a family is unknown.
        UnsupportedError: If the backend cannot run here.
        PatchError: If the patch is active with other settings, or transformers lacks a target. Nothing stays changed.
    """
    REGISTRY.require_backend(backend)
    chosen = settings.Settings(backend, bool(strict))
    families = [patch for module in models.MODULES for patch in module.patches()]
    known = {family.name for module in models.MODULES for family in module.FAMILIES}
    if skip_families and not set(skip_families) <= known | _families_of_transformers():
        raise InputError(f"skip_families is {skip_families!r}. Pass a list of folders in transformers.models.")
    install_mixers = functools.partial(mixers.install, skipped_families=skip_families)
    install_sparse = functools.partial(sparse.install, skipped_families=skip_families, own_hooks=models.INDEXERS)
    install_replay = functools.partial(router_replay.install, skipped_families=skip_families)
    install_towers = functools.partial(any_tower.install, skipped_families=skip_families)
    return MANAGER.apply(
        [
            Patch("settings", lambda editor: editor.set(settings, "active", chosen), settings=chosen),
            Patch("transformers.functions", registration.install_functions, ("settings",)),
            Patch("transformers.loading", registration.install_loading, ("transformers.functions",)),
            Patch("transformers.forward", forward.install, ("transformers.loading",)),
            Patch("transformers.hooks", _install_hooks, ("transformers.forward",)),
            Patch("transformers.mixers", install_mixers, ("transformers.hooks",)),
            Patch("transformers.sparse", install_sparse, ("transformers.hooks",)),
            Patch("transformers.router_replay", install_replay, ("transformers.hooks",)),
            Patch("transformers.towers", install_towers, ("transformers.hooks",)),
            Patch("trl.generation_size", generation_size.install),
            Patch("verl.engines", verl_engines.install, ("transformers.hooks",)),
            *(patch for patch in families if patch.name.partition(".")[0] not in skip_families),
        ]
    )


def _families_of_transformers() -> set[str]:
    return {module.name for module in pkgutil.iter_modules(locate("transformers.models:__path__"))}


def _install_hooks(editor: Editor) -> None:
    for module in HOOKS_IN_ORDER:
        module.install(editor)
