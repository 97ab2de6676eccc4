"""Swaps the parts of a model that are shown to equal a fused operator."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from tabulate import tabulate
from torch import nn

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.core.patching import Editor
from mm_fsdp_ops.exactness import guard
from mm_fsdp_ops.patches.fusion import experts, head, mlps, norms, rotary
from mm_fsdp_ops.patches.fusion.probe import in_clean_thread, kind_of, own_class
from mm_fsdp_ops.patches.fusion.swap import BY_LIGER, Finding, Swap, has_foreign_forward, is_fused, refuse_shallow_copy
from mm_fsdp_ops.patches.transformers.structure import submodels

EXAMINERS = {"rms_norm": norms.examine, "rope": rotary.examine, "swiglu": mlps.examine, "experts": experts.examine}
OPS = (*EXAMINERS, "loss")
TILES = "mlp_tile_tokens"


class _Part(NamedTuple):
    module: nn.Module
    op: str
    finding: Finding


class FuseHandle(AbstractContextManager["FuseHandle"]):
    """What one call of `fuse_model` has done. Print it to see what was swapped, what was left, and why."""

    def __init__(self, report: str, changes: ExitStack) -> None:
        self._report, self._changes = report, changes

    def undo(self) -> None:
        """Give the modules their own forwards back, those of deep copies too. Calling it again does nothing."""
        self._changes.close()

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return self._report


def fuse_model(
    model: nn.Module, ops: Collection[str] | None = None, *, mlp_tile_tokens: int | None = None
) -> FuseHandle:
    """Make a stock model run its norms, rotary embedding, SwiGLU, experts and loss fused, in place.

    Each part is recognised by what it computes on random weights, and what is not shown to be equal is left alone.
    Classes, names, weights and the state dict stay. Call it before or after PEFT and `parallelize_model`. The kernels
    follow the patch's `backend` and `strict`, and without the patch go by the device.

    If a call passes a kernel's limit, or a module's code or settings have changed since, the model's own code runs,
    with one warning. A deep copy of the model is fused too, and an unpickled one is not.

    Args:
        model: A transformers model, or a module that holds one. Its weights may be on any device, or meta.
        ops: Any of `"rms_norm"`, `"rope"`, `"swiglu"`, `"experts"` and `"loss"`; by default all. With `"loss"`, a
            forward call in training mode that is given labels returns `logits=None`. Any other returns logits.
        mlp_tile_tokens: Run each MLP on this many tokens at a time, and compute each tile again in the backward pass.
            Its activations then stop growing with the sequence. Ranks may differ in their number of tiles.

    Returns:
        A handle that has `undo()`, is a context manager, and prints what was swapped, what was left and why.
        `undo()` restores deep copies too.

    Raises:
        InputError: If `model` is no module, a name in `ops` is unknown, or `mlp_tile_tokens` is no positive integer.
            Later, in a forward call, if a label is outside the vocabulary.
        UnsupportedError: Later: under `strict`, where the model's own code would run; for `create_graph=True`; when a
            shallow copy is called, as by `nn.DataParallel`; if a hook keeps uncomputed logits past the forward, or
            the head's input is edited before the loss; and if a tiled MLP has other weights in the backward pass.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"Got a {type(model).__name__}. Pass a torch module, such as trainer.model.")
    if isinstance(ops, str):
        ops = [ops]
    chosen = list(OPS if ops is None else ops)
    for name in chosen:
        if name not in OPS:
            raise InputError(f"ops names {name!r}, which is unknown. Choose from {', '.join(OPS)}.")
    if mlp_tile_tokens is not None:
        if type(mlp_tile_tokens) is not int or mlp_tile_tokens < 1:
            raise InputError(f"mlp_tile_tokens is {mlp_tile_tokens!r}. Pass None, or a positive number of tokens.")
        chosen.append(TILES)

    parts = in_clean_thread(functools.partial(_find_parts, model, chosen, mlp_tile_tokens))
    # A module's last finding counts, since an MLP in tiles runs its own fused SwiGLU.
    swaps = {module: finding for module, _, finding in parts if finding.fused}
    ops_of = defaultdict(list)
    for part in parts:
        if part.finding.fused:
            ops_of[part.module].append(part.op)
    changes = ExitStack()
    for module, finding in swaps.items():
        assert finding.fused is not None
        changes.callback(Swap(module, finding.fused, finding.when_compiling, ops_of[module]).undo)
        for context in finding.contexts:
            changes.enter_context(context)
    if swaps:
        changes.callback(model.register_forward_pre_hook(refuse_shallow_copy).remove)
        guard.watch_if_foreign(model)
    return FuseHandle(_report(parts, chosen), changes)


@contextmanager
def fusing_loaded_models(show: Callable[[FuseHandle], object]) -> Iterator[list[str]]:
    """Inside, `from_pretrained` and `from_config` fuse what they return. It yields the names of those models."""
    editor = Editor()
    names: list[str] = []
    is_loading = ContextVar("mm_fsdp_ops.loading", default=False)

    def fusing(stock: Any) -> Any:
        @functools.wraps(stock.__func__)
        def load(*args: Any, **kwargs: Any) -> Any:
            token = is_loading.set(True)  # A model builds its parts by the same calls.
            try:
                result = stock.__func__(*args, **kwargs)
            finally:
                is_loading.reset(token)
            if not is_loading.get():
                model = result[0] if isinstance(result, tuple) else result
                show(fuse_model(model))
                names.append(type(model).__name__)
            return result

        return classmethod(load)

    try:
        for name in "from_pretrained", "_from_config":
            editor.wrap(f"transformers.modeling_utils:PreTrainedModel.{name}", fusing)
        yield names
    finally:
        editor.undo()


def _find_parts(model: nn.Module, ops: list[str], tile_tokens: int | None) -> list[_Part]:
    parts = []
    by_kind: dict[Hashable, dict[str, Finding]] = {}
    for module in model.modules():
        kind = kind_of(module)
        if kind not in by_kind:
            by_kind[kind] = _examine(module, ops, tile_tokens)
        for op, finding in by_kind[kind].items():
            parts.append(_Part(module, op, _unless_taken(module, finding, may_wrap=False)))
    models = list(submodels(model)) if "loss" in ops else []
    for candidate in models:
        is_inner = any(candidate is not other and candidate in other.modules() for other in models)
        if not is_inner and (found := head.examine(candidate)):
            parts.append(_Part(candidate, "loss", _unless_taken(candidate, found, may_wrap=True)))
    return parts


def _examine(module: nn.Module, ops: list[str], tile_tokens: int | None) -> dict[str, Finding]:
    found = {}
    for op, examine in EXAMINERS.items():
        if op in ops and (finding := examine(module)):
            found[op] = finding
    if own_class(module).__module__.startswith("liger_kernel"):
        return dict.fromkeys(found, BY_LIGER)
    fused = found["swiglu"].fused if "swiglu" in found else None
    if tile_tokens and (finding := mlps.examine_for_tiles(module, tile_tokens, fused)):
        found[TILES] = finding
    return found


def _unless_taken(module: nn.Module, finding: Finding, may_wrap: bool) -> Finding:
    if finding.fused and is_fused(module):
        return Finding("an earlier fuse_model has swapped it")
    if finding.fused and has_foreign_forward(module) and not may_wrap:
        return Finding("another library has given it a forward of its own")
    return finding


def _report(parts: list[_Part], ops: list[str]) -> str:
    rows = []
    for op in sorted(set(ops), key=(*OPS, TILES).index):
        counts = Counter(
            ("swapped" if part.finding.fused else "left", own_class(part.module).__name__, part.finding.text)
            for part in parts
            if part.op == op
        )
        rows += [(op, outcome, f"{count} x {name}", text) for (outcome, name, text), count in counts.items()]
        if not counts:
            rows.append((op, "left", "", "the model has nothing of this kind"))
    return tabulate(rows, tablefmt="plain")
