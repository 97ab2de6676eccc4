"""Swaps the parts of a model that are shown to equal a fused operator."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from tabulate import tabulate
from torch import nn

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.core.patching import Editor
from mm_fsdp_ops.patches.fusion import experts, head, mlps, norms, rotary
from mm_fsdp_ops.patches.fusion.probe import apart, kind_of, own_class
from mm_fsdp_ops.patches.fusion.swap import Finding, Swap, has_foreign_forward, is_fused, refuse_shallow_copy
from mm_fsdp_ops.patches.transformers.structure import submodels

EXAMINERS = {"rms_norm": norms.examine, "rope": rotary.examine, "swiglu": mlps.examine, "experts": experts.examine}
OPS = (*EXAMINERS, "loss")
TILES = "mlp_tile_tokens"
Handle = TypeVar("Handle", bound="FuseHandle")


class FuseHandle:
    """What one call of `fuse_model` has done. Print it to see what was swapped, what was left, and why."""

    def __init__(
        self, model: nn.Module, swaps: list[Swap], counts: Counter[tuple[str, bool, str, str]], idle: list[str]
    ) -> None:
        self._swaps, self._counts, self._idle = swaps, counts, idle
        self._guard = model.register_forward_pre_hook(refuse_shallow_copy) if swaps else None

    def undo(self) -> None:
        """Give the modules their own forwards back. Calling it again does nothing."""
        while self._swaps:
            self._swaps.pop().undo()
        if self._guard is not None:
            self._guard.remove()

    def __enter__(self: Handle) -> Handle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        rows = [
            (op, "swapped" if swapped else "left", f"{count} x {name}", text)
            for (op, swapped, name, text), count in self._counts.items()
        ]
        rows += [(op, "left", "", "the model has nothing of this kind") for op in self._idle]
        return tabulate(sorted(rows, key=lambda row: (*OPS, TILES).index(row[0])), tablefmt="plain")


def fuse_model(
    model: nn.Module, ops: Collection[str] | None = None, *, mlp_tile_tokens: int | None = None
) -> FuseHandle:
    """Make a stock model run its norms, rotary embedding, SwiGLU, experts and loss fused, in place.

    Each part is recognised by what it computes on random weights, and what is not shown to be equal is left alone.
    Names, weights and the state dict stay. Call it before or after PEFT and `parallelize_model`. The kernels follow the
    patch's `backend` and `strict`, and without the patch go by the device.

    Args:
        model: A transformers model, or a module that holds one. Its weights may be on any device, or meta.
        ops: Any of `"rms_norm"`, `"rope"`, `"swiglu"`, `"experts"` and `"loss"`; by default all. With `"loss"`, a
            forward call in training mode that is given labels returns `logits=None`.
        mlp_tile_tokens: Run each MLP on this many tokens at a time, and compute each tile again in the backward pass.
            Its activations then stop growing with the sequence.

    Returns:
        A handle that has `undo()`, is a context manager, and prints what was swapped, what was left and why.

    Raises:
        InputError: If `model` is no module, a name in `ops` is unknown, or `mlp_tile_tokens` is no positive integer.
            Later, in a forward call, if a label is outside the vocabulary.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"Got a {type(model).__name__}. Pass a torch module, such as trainer.model.")
    chosen = list(OPS if ops is None else [ops] if isinstance(ops, str) else ops)
    if unknown := [name for name in chosen if name not in OPS]:
        raise InputError(f"ops names {unknown[0]!r}, which is unknown. Choose from {', '.join(OPS)}.")
    if mlp_tile_tokens is not None and (type(mlp_tile_tokens) is not int or mlp_tile_tokens < 1):
        raise InputError(f"mlp_tile_tokens is {mlp_tile_tokens!r}. Pass None, or a positive number of tokens.")

    findings = apart(lambda: list(_findings(model, chosen, mlp_tile_tokens)))
    counts = Counter((op, x.fused is not None, own_class(module).__name__, x.text) for module, op, x in findings)
    last = {module: x for module, _, x in findings if x.fused}  # An MLP in tiles runs its own fused SwiGLU.
    swaps = [Swap(module, x.fused, x.when_compiling) for module, x in last.items() if x.fused]
    idle = [op for op in [*chosen, *[TILES] * bool(mlp_tile_tokens)] if op not in {op for _, op, _ in findings}]
    return FuseHandle(model, swaps, counts, idle)


@contextmanager
def fusing_loaded_models(show: Callable[[FuseHandle], object]) -> Iterator[list[str]]:
    """Inside, `from_pretrained` and `from_config` fuse what they return. It yields the names of those models."""
    editor, names, is_loading = Editor(), list[str](), ContextVar("mm_fsdp_ops.loading", default=False)

    def fusing(stock: Any) -> Any:
        @functools.wraps(stock.__func__)
        def load(*args: Any, **kwargs: Any) -> Any:
            token = is_loading.set(True)  # A model builds its parts by the same calls.
            try:
                result = stock.__func__(*args, **kwargs)
            finally:
                is_loading.reset(token)
            if not is_loading.get():
                show(fuse_model(model := result[0] if isinstance(result, tuple) else result))
                names.append(type(model).__name__)
            return result

        return classmethod(load)

    try:
        for name in "from_pretrained", "_from_config":
            editor.wrap(f"transformers.modeling_utils:PreTrainedModel.{name}", fusing)
        yield names
    finally:
        editor.undo()


def _findings(model: nn.Module, ops: list[str], tile: int | None) -> Iterator[tuple[nn.Module, str, Finding]]:
    known: dict[Hashable, dict[str, Finding]] = {}
    models = list(submodels(model))
    for module in model.modules():
        if (kind := kind_of(module)) not in known:
            known[kind] = _examine(module, ops, tile)
        for op, finding in known[kind].items():
            yield module, op, _unless_taken(module, finding, may_wrap=False)
    for outermost in (x for x in models if not any(x is not y and x in y.modules() for y in models)):
        if "loss" in ops and (found := head.examine(outermost)):
            yield outermost, "loss", _unless_taken(outermost, found, may_wrap=True)


def _examine(module: nn.Module, ops: list[str], tile: int | None) -> dict[str, Finding]:
    found = {op: x for op, examine in EXAMINERS.items() if op in ops and (x := examine(module))}
    if own_class(module).__module__.startswith("liger_kernel"):
        return dict.fromkeys(found, Finding("Liger has fused it"))
    inner = found["swiglu"].fused if "swiglu" in found else None
    return found | ({TILES: x} if tile and (x := mlps.examine_for_tiles(module, tile, inner)) else {})


def _unless_taken(module: nn.Module, finding: Finding, may_wrap: bool) -> Finding:
    if finding.fused and is_fused(module):
        return Finding("an earlier fuse_model has swapped it")
    if finding.fused and has_foreign_forward(module) and not may_wrap:
        return Finding("another library has given it a forward of its own")
    return finding
