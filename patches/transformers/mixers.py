"""Recurrent layers and short convolutions of any family, restarted at each document and run across ranks.

A mixer is a layer whose forward reaches one of the functions in `mixer_functions.py`. Its own forward still runs, and
only those functions are replaced. The batch's plan goes down as a keyword, which checkpointing keeps for recomputation.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from mm_fsdp_ops.core.autograd import in_backward_pass
from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.core.patching import Editor, names_used_by
from mm_fsdp_ops.ops.recurrence.entry import Recurrence
from mm_fsdp_ops.ops.recurrence.interface import Options, Tokens
from mm_fsdp_ops.patches.transformers import mixer_functions as functions
from mm_fsdp_ops.patches.transformers.checkpointing import wrap_layer
from mm_fsdp_ops.patches.transformers.hooks import CACHE_KEYS, HOOKS, RECURRENCE, on_modelling_files, shard_of
from mm_fsdp_ops.patches.transformers.structure import classes_in, own_modules
from mm_fsdp_ops.sequence.documents import refuse_unread_boundaries, tokens_of
from mm_fsdp_ops.sequence.scope import Scope

KEY = "sequence_recurrence"
_ON_THE_LAYER: dict[str, Callable[..., Any]] = {
    functions.CONVOLUTION: functions.convolution,
    "chunk_gated_delta_rule": functions.delta_rule,
}
"""Up to transformers 5.5, a delta net keeps its two kernels as attributes."""
_HAS_HAD_DOCUMENTS = "_mm_fsdp_ops_has_had_documents"
"""Set on a mixer whose last pass had a plan. Its recomputation needs one too."""

_CALLS: dict[type, int] = {}
"""Each class of mixer, and how many of the functions its forward calls."""


class _Plan:
    """This is a plain class, since it passes through FSDP2 as a keyword."""

    def __init__(self, recurrence: Recurrence) -> None:
        self.recurrence, self.calls = recurrence, 0


_running: ContextVar[_Plan | None] = ContextVar("mm_fsdp_ops.mixers", default=None)


def install(editor: Editor, skipped_families: Collection[str]) -> None:
    on_modelling_files(editor, skipped_families, functools.partial(_install_in, editor))


def add_mixer(editor: Editor, layer_class: Any, calls: int) -> None:
    """`calls` is how many of the shared functions its forward reaches."""
    editor.set(_CALLS, layer_class, calls)
    editor.set(layer_class, "forward", _as_mixer(layer_class.forward), watched=False)


def running_recurrence() -> Recurrence | None:
    """The batch's, inside a mixer that is not left to the stock code."""
    plan = None if torch.compiler.is_compiling() else _running.get()
    return None if plan is None else plan.recurrence


def is_mixer(module: nn.Module) -> bool:
    return _calls_of(module) > 0


def has_no_attention(model_class: type) -> bool:
    """Whether the model's only layers that look along the sequence are mixers, as in Mamba."""
    modules = {parent.__module__ for parent in model_class.__mro__} & {mixer.__module__ for mixer in _CALLS}
    return bool(modules) and not any("Attention" in name for module in modules for name in vars(sys.modules[module]))


def state_shape(mixer: nn.Module, hidden_size: int) -> tuple[int, int, int] | None:
    """The heads and two widths of the state of a mixer on the meta device, or None if it only convolves."""
    if _calls_of(mixer) == 1:
        return None
    watcher: Any = _StateWatcher()
    weight = next(mixer.parameters())
    with _running_with(_Plan(watcher)), torch.no_grad():
        mixer(weight.new_empty(1, 2, hidden_size))
    return watcher.shape


class _StateWatcher:
    """Stands in for a `Recurrence`, and computes nothing."""

    shape: tuple[int, int, int] | None = None

    def convolve(self, hidden: Tensor, *_: Any) -> Tensor:
        return hidden

    def scan(self, tokens: Tokens, _: Options) -> Tensor:
        self.shape = tokens.state_shape
        return tokens.v


def _calls_of(module: nn.Module) -> int:
    return next((_CALLS[parent] for parent in type(module).__mro__ if parent in _CALLS), 0)


def _install_in(editor: Editor, module: ModuleType) -> None:
    names = vars(module)
    if functions.CONVOLUTION not in names:  # Every kind of mixer has a convolution.
        return
    classes = classes_in(module)
    mixers = {item: calls for item in classes if "forward" in vars(item) and (calls := _count_calls(item, names))}
    defined = [name for name in functions.REPLACEMENTS if _is_defined_in(names, name)]
    if not mixers or not all(functions.is_the_usual_function(name, names[name]) for name in defined):
        return

    for name in defined:
        editor.set(module, name, _diverted(names[name], functions.REPLACEMENTS[name]), watched=False)
    for name in names.keys() & set(functions.SHORTCUTS):
        editor.set(module, name, _diverted(names[name], functions.no_shortcut), watched=False)
    for item in classes:
        if item in mixers:
            add_mixer(editor, item, mixers[item])
        elif issubclass(item, GradientCheckpointingLayer) and "forward" in vars(item):
            wrap_layer(editor, item, _as_layer)
            editor.set(item, "__call__", _passing_plan(item.__call__), watched=False)
        elif issubclass(item, PreTrainedModel):
            editor.set(HOOKS, (item, RECURRENCE), _planned)


def _is_defined_in(names: dict[str, Any], name: str) -> bool:
    """Older releases import a fused kernel under such a name, and have a second path that is written out."""
    return getattr(functions.in_plain_torch(names.get(name)), "__globals__", None) is names


def _count_calls(layer_class: Any, names: dict[str, Any]) -> int:
    """How many of the functions a forward reaches, directly or through helpers such as `causal_conv1d_forward`."""
    used = set(names_used_by(layer_class.forward))
    if _ON_THE_LAYER.keys() <= used & set(names_used_by(layer_class.__init__)) and functions.GATED_DELTA_RULE in names:
        return len(_ON_THE_LAYER)
    used.update(*(names_used_by(functions.in_plain_torch(names.get(name))) for name in used & names.keys()))
    called = [name for name in functions.REPLACEMENTS if name in used and _is_defined_in(names, name)]
    # A layer that convolves, and is not named as a convolution, may have a scan that we do not know.
    may_hide_a_scan = called == [functions.CONVOLUTION] and "Conv" not in layer_class.__name__
    return 0 if may_hide_a_scan else len(called)


@contextmanager
def _planned(model: Any, scope: Scope, arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    plan, expected_calls = _plan_for(model, scope, arguments)
    if plan is None:
        yield {}
        return
    with _running_with(plan):
        yield {KEY: plan, "use_cache": False}
    if plan.calls < expected_calls:
        raise UnsupportedError(
            f"A recurrent layer of {scope.model} did not call transformers' own functions, such as "
            f"{functions.CONVOLUTION}, so its state has crossed documents. Turn off whatever replaced its forward, "
            "such as use_kernels=True or another library's patch. Compile whole layers, and not their parts."
        )


@torch.compiler.disable
def _plan_for(model: Any, scope: Scope, arguments: dict[str, Any]) -> tuple[_Plan | None, int]:
    """No plan leaves the stock code to run. The number is of the calls that the model's mixers must make."""
    tokens = tokens_of(arguments)
    if tokens is None:
        return None, 0
    has_cache = any(arguments.get(name) is not None for name in CACHE_KEYS)
    is_needed = scope.boundaries.shard is not None or scope.is_packed(len(tokens))
    if not (is_needed or scope.dense_mask or scope.sliced):
        refuse_unread_boundaries(arguments, len(tokens))
    if not is_needed and (has_cache or not _is_faster(model, scope, arguments)):
        return None, 0
    calls = sum(map(_calls_of, own_modules(model)))
    if not calls:
        return None, 0

    shard = shard_of(scope, arguments)
    if not is_needed:
        return None if shard.holes else _Plan(Recurrence(shard, tokens.device)), 0
    if shard.holes or has_cache:
        cause = "a mask that hides tokens inside a document" if shard.holes else "a cache"
        raise UnsupportedError(
            f"The recurrent layers of {scope.model} cannot take {cause} with a packed or sharded batch. Leave it out."
        )
    if has_no_attention(type(model)):
        scope.outermost.attended_across_ranks = True
    return _Plan(Recurrence(shard, tokens.device)), calls


def _is_faster(model: Any, scope: Scope, arguments: dict[str, Any]) -> bool:
    """For rows that are whole documents. The stock backward pass is quadratic, unless mamba-ssm runs it."""
    use_cache = arguments.get("use_cache")
    fills_cache = getattr(model.config, "use_cache", False) if use_cache is None else use_cache
    has_mamba_ssm = "mamba_ssm" in sys.modules and model.device.type == "cuda"
    is_plain = not (scope.dense_mask or scope.sliced)
    return torch.is_grad_enabled() and is_plain and not fills_cache and not has_mamba_ssm


@torch.compiler.disable
def _running_plan() -> _Plan | None:
    return _running.get()


@contextmanager
def _running_with(plan: _Plan | None) -> Iterator[None]:
    token = _running.set(plan)
    try:
        yield
    finally:
        _running.reset(token)


def _passing_plan(call: Callable[..., Any]) -> Callable[..., Any]:
    """Some models hand no keywords to their layers. This adds ours, before the layer's own checkpoint takes them."""

    @functools.wraps(call)
    def layer_call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        plan = None if KEY in kwargs else _running_plan()
        return call(layer, *args, **kwargs) if plan is None else call(layer, *args, **kwargs, **{KEY: plan})

    return layer_call


def _as_layer(forward: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable
    def run(layer: Any, plan: _Plan, *args: Any, **kwargs: Any) -> Any:
        with _running_with(plan):
            return forward(layer, *args, **kwargs)

    @functools.wraps(forward)
    def layer_forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        plan = kwargs.pop(KEY, None)
        if plan is None or not any(map(is_mixer, layer.modules())):
            return forward(layer, *args, **kwargs)
        return run(layer, plan, *args, **kwargs)

    return layer_forward


def _as_mixer(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def mixer_forward(mixer: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # A layer that has a plan is not compiled.
            return forward(mixer, *args, **kwargs)
        plan = _running.get()
        if plan is None:
            if in_backward_pass() and vars(mixer).get(_HAS_HAD_DOCUMENTS):
                raise UnsupportedError(
                    f"{type(mixer).__name__} is being recomputed by a checkpoint that has not kept the batch's "
                    "documents. Checkpoint whole layers, as gradient_checkpointing=True does."
                )
            if torch.is_grad_enabled():
                vars(mixer).pop(_HAS_HAD_DOCUMENTS, None)
            return forward(mixer, *args, **kwargs)
        vars(mixer)[_HAS_HAD_DOCUMENTS] = True
        with _with_own_kernels_diverted(mixer):
            return forward(mixer, *args, **kwargs)

    return mixer_forward


@contextmanager
def _with_own_kernels_diverted(mixer: Any) -> Iterator[None]:
    def by_module(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return mixer.act(mixer.conv1d(x)[..., : x.shape[2]])

    with ExitStack() as stack:
        for name in _ON_THE_LAYER.keys() & vars(mixer).keys():
            kernel = getattr(mixer, name)
            stack.callback(setattr, mixer, name, kernel)
            setattr(mixer, name, _diverted(kernel or by_module, _ON_THE_LAYER[name]))
        yield


def _diverted(stock: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock, updated=())  # With the kernels package installed, it is a module.
    def call(*args: Any, **kwargs: Any) -> Any:
        plan = None if torch.compiler.is_compiling() else _running.get()
        if plan is None:
            return stock(*args, **kwargs)
        plan.calls += replacement is not functions.no_shortcut
        return replacement(plan.recurrence, stock, *args, **kwargs)

    return call
