"""Decides when a model is checked, keeps the verdict on it, and holds each batch to that verdict.

A model is checked at set-up. With the patch alone, a class that is not transformers' own is checked at its first batch
that may be packed. A check is repeated only for a new case: what the program, and so every rank, has changed since.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel

from mm_fsdp_ops.core import settings
from mm_fsdp_ops.core.autograd import in_backward_pass
from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.core.patching import Editor
from mm_fsdp_ops.distributed import state as parallel
from mm_fsdp_ops.exactness.checker import Checker
from mm_fsdp_ops.exactness.losses import uses_loss_function
from mm_fsdp_ops.exactness.outputs import class_name, without_pooled_rows
from mm_fsdp_ops.exactness.probes import predicts_tokens
from mm_fsdp_ops.exactness.runner import OBSERVER, Runner, takes_keyword
from mm_fsdp_ops.exactness.verdict import Verdict
from mm_fsdp_ops.patches.fusion.swap import foreign_forward
from mm_fsdp_ops.patches.transformers import loss
from mm_fsdp_ops.patches.transformers.heads import is_classifier
from mm_fsdp_ops.patches.transformers.hooks import CACHE_KEYS, add_hook, tokens_of
from mm_fsdp_ops.patches.transformers.names import is_ours, is_presharded
from mm_fsdp_ops.patches.transformers.structure import is_stock_class, package_of, submodels
from mm_fsdp_ops.sequence.record import RECORD_KEY, options_in, record_of, shard_in
from mm_fsdp_ops.sequence.scope import Scope

_OWN, _OF_OUTERMOST = "_mm_fsdp_ops_verdicts", "_mm_fsdp_ops_outer_verdicts"
_NO_SETTINGS = "training", "use_cache", "gradient_checkpointing"
_checking = threading.RLock()


class _Verdicts:
    """What is known of one module. Copies of the module take it with them."""

    def __init__(self, model: nn.Module, thorough: bool) -> None:
        self.thorough = thorough
        """False after `check=False`. Then only a head that is not stock is looked at, to learn what its loss is."""
        self.by_case: dict[Hashable, Verdict] = {}
        self.latest: Verdict | None = None
        self.toggled: frozenset[str] = frozenset()
        """The settings that the program has turned on or off between calls. What a forward writes is none."""
        self.settings_after_last_call = _settings_that_are_on(model)


def check_model(model: nn.Module) -> None:
    """Raise if the model's results or gradients on packed or sharded input differ from those on each document alone.

    Every rank calls this. `parallelize_model` runs the same check by itself, but refuses only the batches on which the
    model is wrong. Call this to learn the outcome at once, or after you have changed the model's layers or hooks.

    On an exact model it runs at most 8 passes of at most 144 tokens, on the model as it stands: sharded or not, wrapped
    by PEFT, in any dtype. The input is sharded under context parallelism, and otherwise packed and padded. Weights,
    gradients, mode and random state stay as they were.

    Args:
        model: Takes `input_ids` and `position_ids` as keywords, and lies on this rank's device.

    Raises:
        UnsupportedError: On every rank, if a result differs, or if the model is refused such a batch for a known cause.
        InputError: On every rank, if the model cannot be run: its weights are missing or differ between the ranks of a
            group, or it fails on a plain batch.
    """
    model = model.module if isinstance(model, DistributedDataParallel) else model
    implementation = _implementation(model)
    if implementation is not None and not is_ours(implementation):
        raise UnsupportedError(
            f"{class_name(next(submodels(model)))} runs {implementation} attention. Apply the patch, then load the "
            "model with attn_implementation='flash_attention_2'."
        )
    verdict = _check_at_setup(model, with_any_loss=True)
    for name, kind in verdict.own_losses.items():
        if kind is None:
            loss.refuse(name)
    _raise_any_fault(verdict)
    if verdict.untested:
        raise verdict.untested


def watch(model: nn.Module, thorough: bool = True) -> None:
    """Hold this module's batches to a verdict. If there is none by the first one that may be packed, check it then."""
    if _OWN not in vars(model):
        model.register_forward_pre_hook(_before_call, with_kwargs=True, prepend=True)
        model.register_forward_hook(_after_call)
    verdicts = vars(model)[_OWN] = _Verdicts(model, thorough)
    for part in submodels(model):
        if part is not model:
            vars(part)[_OF_OUTERMOST] = verdicts


def watch_if_foreign(model: nn.Module) -> None:
    """For a caller that wraps the model's forward. A check that the first batch starts then runs outside that."""
    host = next(submodels(model), None)
    if host is not None and not is_stock_class(host) and vars(host).keys().isdisjoint([_OWN, _OF_OUTERMOST]):
        watch(model)


def check_if_possible(model: nn.Module) -> None:
    """The check at set-up. Under context parallelism every batch will be sharded, so a fault raises here already."""
    implementation = _implementation(model)
    if is_ours(implementation) and not is_presharded(implementation):
        verdict = _check_at_setup(model, with_any_loss=False)
        if _will_be_sharded():
            _raise_any_fault(verdict)


def check_before_call(model: nn.Module, arguments: dict[str, Any]) -> None:
    """For a caller that is about to swap the model's forward, which the checker must not see."""
    for module in model.modules():
        is_host = module is next(submodels(model))
        if is_host or _OWN in vars(module):
            _verdict_for(module, arguments)
        if is_host:
            return


def install(editor: Editor) -> None:
    add_hook(editor, "verdict", _round_forward)


@torch.compiler.disable
def _before_call(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs on the outermost module, before any wrapper's or instance's code."""
    if OBSERVER.get() is not None:
        return None
    verdict = _verdict_for(model, dict(zip(["input_ids"], args, strict=False)) | kwargs)
    if verdict is not None:
        verdict.require_exact_outer_loss(kwargs)
    if RECORD_KEY in kwargs and shard_in(kwargs) is None and not takes_keyword(model, RECORD_KEY):
        return args, {name: value for name, value in kwargs.items() if name != RECORD_KEY}
    return None


@torch.compiler.disable
def _after_call(model: nn.Module, args: Any, output: Any) -> Any:
    if _OWN in vars(model) and OBSERVER.get() is None:
        vars(model)[_OWN].settings_after_last_call = _settings_that_are_on(model)
    return output


@contextmanager
def _round_forward(model: Any, scope: Scope, arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Runs round each transformers model, also if its `forward` is called directly."""
    observer = _enter(model, scope, arguments) if scope.outer is None else None
    if observer is None:
        yield {}
    else:
        with observer(model, scope):
            yield {}


@torch.compiler.disable
def _enter(model: Any, scope: Scope, arguments: dict[str, Any]) -> Any:
    if OBSERVER.get() is not None:
        scope.in_check = True
        return OBSERVER.get()
    verdict = _verdict_for(model, arguments)
    if verdict is not None:
        verdict.require_exact_layers(scope)
        scope.own_loss = verdict.own_losses.get(class_name(model))
        if _OWN in vars(model) and verdict is vars(model)[_OWN].latest:
            verdict.require_exact_outer_loss(arguments)
            scope.after_forward.append(functools.partial(_after_call, model, ()))
    scope.after_forward.append(functools.partial(without_pooled_rows, model, scope, verdict))
    return None


def _verdict_for(model: nn.Module, arguments: dict[str, Any]) -> Verdict | None:
    """The verdict that holds for this call. This runs the checker if one is needed and missing."""
    outer: _Verdicts | None = vars(model).get(_OF_OUTERMOST)
    if outer is not None and outer.latest is not None and not outer.latest.untested:
        return outer.latest
    verdicts: _Verdicts | None = vars(model).get(_OWN)
    if verdicts is not None:
        now = _settings_that_are_on(model)
        verdicts.toggled ^= now ^ verdicts.settings_after_last_call
        verdicts.settings_after_last_call = now
    latest = verdicts.latest if verdicts else None

    # Only such a batch shows that every rank is making this call. Rank 0 may be generating by itself.
    has_targets = RECORD_KEY in arguments or arguments.get("shift_labels") is not None
    if (latest is not None and not has_targets) or not (has_targets or _may_be_packed(arguments)):
        return latest
    watcher = verdicts or outer
    if not (watcher and watcher.thorough) and not _has_unknown_code(model, arguments, sees_instance=watcher is None):
        return latest
    implementation = _implementation(model)
    if settings.active is None or implementation is None or is_presharded(implementation) or in_backward_pass():
        return latest

    with _checking:
        if _OWN not in vars(model):
            watch(model, outer.thorough if outer else True)
        verdicts = vars(model)[_OWN]
        case = _case(model, arguments, shard_in(arguments) is not None, model.training)
        if case not in verdicts.by_case:
            verdicts.by_case[case] = _check(model, arguments, shard_in(arguments) is not None)
        verdicts.latest = verdicts.by_case[case]
        return verdicts.latest


def _check_at_setup(model: nn.Module, with_any_loss: bool) -> Verdict:
    watch(model)
    verdicts, verdict = vars(model)[_OWN], _check(model, {}, _will_be_sharded(), with_any_loss)
    if not verdict.untested:  # Otherwise the first batch tries again. The weights may be there by then.
        verdicts.latest = verdicts.by_case[_case(model, {}, _will_be_sharded(), training=True)] = verdict
    return verdict


def _check(model: nn.Module, example: dict[str, Any], sharded: bool, with_any_loss: bool = False) -> Verdict:
    host, thorough = next(submodels(model), None), vars(model)[_OWN].thorough
    has_outer_code = thorough and host is not None and (_has_outer_code(model) or _has_users_hook(model))
    with_loss = False
    if host is not None and takes_keyword(model, "labels") and not is_classifier(host):
        # Labels of another kind could crash a model that does not predict tokens, so wait until it is given some.
        is_safe = host.can_generate() or example.get("shift_labels") is not None
        with_loss = is_safe and (with_any_loss or has_outer_code or not uses_loss_function(host))
    on_all_ranks = not example or RECORD_KEY in example
    checker = Checker(Runner(model, example, sharded), on_all_ranks, with_loss, has_outer_code)
    verdict = checker.verdict(model.training or not example or _is_all_stock(model), with_layers=thorough)
    if not thorough:
        verdict.outer_loss_fault = None
    return verdict


def _case(model: nn.Module, arguments: dict[str, Any], sharded: bool, training: bool) -> Hashable:
    """All that a verdict depends on. It must be the same on all ranks, since they run a check together."""
    host = next(submodels(model), None)
    has_other_labels = host is not None and not host.can_generate() and arguments.get("shift_labels") is not None
    if host is None or _is_all_stock(model):
        return sharded, has_other_labels
    tokens, record = tokens_of(arguments), record_of(arguments)
    options = options_in(arguments, tokens.shape[:2]) if isinstance(tokens, Tensor) else frozenset()
    options |= record.options if record else frozenset()
    functions = foreign_forward(model), foreign_forward(host), vars(host).get("_loss_function")
    # By their code, since some trainers make a new closure for each step.
    codes = tuple(id(getattr(function, "__code__", type(function))) for function in functions)
    return sharded, has_other_labels, training, options, codes, vars(model)[_OWN].toggled


def _settings_that_are_on(model: nn.Module) -> frozenset[str]:
    """A schedule turns a term of the loss on by such a number."""
    host = next(submodels(model), None)
    if host is None or _is_all_stock(model):
        return frozenset()
    attributes = vars(host.config) | vars(host) | vars(model)
    on = (name for name, value in attributes.items() if isinstance(value, int | float) and value)
    return frozenset(name for name in on if not name.startswith("_") and name not in _NO_SETTINGS)


def _may_be_packed(arguments: dict[str, Any]) -> bool:
    """Ranks must check together, so this cannot wait until one of them really has a packed row."""
    has_boundaries = arguments.get("position_ids") is not None or arguments.get("cu_seq_lens_q") is not None
    return has_boundaries and all(arguments.get(name) is None for name in CACHE_KEYS)


def _has_unknown_code(model: nn.Module, arguments: dict[str, Any], sees_instance: bool) -> bool:
    """Whether a transformers model needs a check although no set-up has asked for one."""
    if not isinstance(model, PreTrainedModel):
        return False
    if not is_stock_class(model) or (sees_instance and RECORD_KEY in arguments and foreign_forward(model)):
        return True
    asks_for_loss = arguments.get("labels") is not None and arguments.get("shift_labels") is not None
    return asks_for_loss and predicts_tokens(model) and not uses_loss_function(model)


def _is_all_stock(model: nn.Module) -> bool:
    host = next(submodels(model), None)
    return host is not None and is_stock_class(host) and not _has_outer_code(model)


def _has_outer_code(model: nn.Module) -> bool:
    host = next(submodels(model))
    is_wrapped = model is not host and package_of(model) != "peft"
    return is_wrapped or bool(foreign_forward(model) or foreign_forward(host))


def _has_users_hook(model: nn.Module) -> bool:
    for module in model, next(submodels(model)):
        for hook in module._forward_hooks.values():
            package = str(getattr(getattr(hook, "func", hook), "__module__", "")).partition(".")[0]
            if package not in ("torch", "transformers", "accelerate", "mm_fsdp_ops"):
                return True
    return False


def _implementation(model: nn.Module) -> str | None:
    host = next(submodels(model), None)
    return None if host is None else host.config.get_text_config()._attn_implementation


def _will_be_sharded() -> bool:
    state = parallel.current
    return state is not None and state.cp_size > 1 and not state.presharded


def _raise_any_fault(verdict: Verdict) -> None:
    for message in *verdict.faults.values(), verdict.outer_loss_fault:
        if message:
            raise UnsupportedError(message)
