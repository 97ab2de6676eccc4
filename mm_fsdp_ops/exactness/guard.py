"""Decides when a model is checked, keeps the verdict on it, and holds each batch to that verdict.

A model is checked at set-up. With the patch alone, a class that is not transformers' own is checked at its first batch
that may be packed. A check is repeated only for a new case, as `cases.py` defines it.
"""

import functools
import inspect
import threading
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel

from mm_fsdp_ops.core import settings
from mm_fsdp_ops.core.autograd import in_backward_pass
from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.core.patching import Editor
from mm_fsdp_ops.distributed import state as parallel
from mm_fsdp_ops.exactness.cases import Settings, case_of, has_outer_forward, has_users_hook, is_all_stock
from mm_fsdp_ops.exactness.checker import check
from mm_fsdp_ops.exactness.media import check_media
from mm_fsdp_ops.exactness.outputs import class_name, without_pooled_rows
from mm_fsdp_ops.exactness.runner import OBSERVER, Runner, takes_keyword
from mm_fsdp_ops.exactness.verdict import Verdict
from mm_fsdp_ops.patches.fusion.swap import foreign_forward
from mm_fsdp_ops.patches.transformers import loss
from mm_fsdp_ops.patches.transformers.hooks import CACHE_KEYS, add_hook
from mm_fsdp_ops.patches.transformers.names import is_ours, is_presharded
from mm_fsdp_ops.patches.transformers.structure import is_stock_class, predicts_tokens, submodels, uses_loss_function
from mm_fsdp_ops.patches.transformers.support import remedy_for_stock_attention
from mm_fsdp_ops.sequence.documents import has_boundaries
from mm_fsdp_ops.sequence.record import RECORD_KEY, record_of, shard_in
from mm_fsdp_ops.sequence.scope import Scope

_OWN, _OF_OUTERMOST = "_mm_fsdp_ops_verdicts", "_mm_fsdp_ops_outer_verdicts"
_checking = threading.RLock()


class _Verdicts:
    """What is known of one module. Copies of the module take it with them."""

    def __init__(self, model: nn.Module, thorough: bool) -> None:
        self.thorough = thorough
        """False after `check=False`. Then only a head that is not stock is looked at, to learn what its loss is."""
        self.settings = Settings(model)
        self.by_case: dict[Hashable, Verdict] = {}
        self.latest: Verdict | None = None


def check_model(model: nn.Module) -> None:
    """Raise if the model's results or gradients on packed or sharded input differ from those on each document alone.

    Every rank calls this. `parallelize_model` runs the same check by itself, but refuses only the batches on which the
    model is wrong. Call this to learn the outcome at once, or after you have changed the model's layers or hooks.

    On an exact model it runs at most 8 passes of at most 144 tokens, on the model as it stands: sharded or not, wrapped
    by PEFT, in any dtype. The input is sharded under context parallelism, and otherwise packed and padded. Weights,
    gradients, mode and random state stay as they were.

    For a model with towers, this call also makes up small images and sounds, and compares a few forward passes on them.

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
            f"{class_name(next(submodels(model)))} runs {implementation} attention. {remedy_for_stock_attention(model)}"
        )
    watch(model)
    verdict = _check_at_setup(model, asked_for=True)
    for name, kind in verdict.own_losses.items():
        if kind is None:
            loss.refuse(name)
    verdict.raise_any_fault()
    if verdict.untested:
        raise verdict.untested
    check_media(Runner(model, {}, _will_be_sharded(), with_labels=False))


def check_if_possible(model: nn.Module) -> None:
    """The check at set-up. Under context parallelism every batch will be sharded, so a fault raises here already."""
    watch(model)
    implementation = _implementation(model)
    if is_ours(implementation) and not is_presharded(implementation):
        verdict = _check_at_setup(model, asked_for=False)
        if _will_be_sharded():
            verdict.raise_any_fault()


def check_if_untested(model: nn.Module) -> None:
    """Try the check at set-up again, if it had to wait for the weights."""
    verdicts = vars(model)[_OWN]
    if verdicts.thorough and verdicts.latest is None:
        check_if_possible(model)


def watch(model: nn.Module, thorough: bool = True) -> None:
    """Hold this module's batches to a verdict. If there is none by the first one that may be packed, check it then."""
    if _OWN not in vars(model):
        model.register_forward_pre_hook(_before_call, with_kwargs=True, prepend=True)
        model.register_forward_hook(_after_call)
        model.register_forward_hook(_require_weighted_loss, with_kwargs=True)
    verdicts = vars(model)[_OWN] = _Verdicts(model, thorough)
    for part in submodels(model):
        vars(part)[_OF_OUTERMOST] = None if part is model else verdicts


def watch_if_foreign(model: nn.Module) -> None:
    """For a caller that wraps the model's forward. A check that the first batch starts then runs outside that."""
    host = next(submodels(model), None)
    if host is not None and _OF_OUTERMOST not in vars(host) and not (is_stock_class(host) and uses_loss_function(host)):
        watch(model, thorough=not is_stock_class(host))


def check_before_call(model: nn.Module, arguments: dict[str, Any]) -> None:
    """For a caller that is about to swap the model's forward for one call, which the checker must not see."""
    for module in model.modules():
        if _OWN in vars(module) or isinstance(module, PreTrainedModel):
            _verdict_for(module, arguments)
        if isinstance(module, PreTrainedModel):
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
    if OBSERVER.get() is None:
        vars(model)[_OWN].settings.after_call(model)
    return output


@torch.compiler.disable
def _require_weighted_loss(model: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    record = record_of(kwargs)
    if record is None or kwargs.get("shift_weights") is None or kwargs.get("labels") is None:
        return
    if "shift_weights" not in inspect.signature(model.forward).parameters:
        loss.require_weighted_loss(class_name(model), record, output)


@torch.compiler.disable
def _round_forward(model: Any, scope: Scope, arguments: dict[str, Any]) -> AbstractContextManager[Any]:
    """Runs round each transformers model. It serves the first call, and calls of `forward`, which run no pre-hook."""
    if scope.outer is not None:
        return nullcontext()
    observer = OBSERVER.get()
    if observer is not None:
        scope.in_check = True
        return observer(model, scope)

    verdict = _verdict_for(model, arguments) or Verdict()
    verdict.require_exact_layers(scope)
    if _OWN in vars(model) and verdict is vars(model)[_OWN].latest:
        verdict.require_exact_outer_loss(arguments)
        scope.after_forward.append(functools.partial(_after_call, model, ()))
    scope.own_loss = verdict.own_losses.get(class_name(model))
    scope.after_forward.append(functools.partial(without_pooled_rows, model, scope, verdict.shapes[class_name(model)]))
    return nullcontext()


def _verdict_for(model: nn.Module, arguments: dict[str, Any]) -> Verdict | None:
    """The verdict that holds for this call. This runs the checker if one is needed and missing."""
    outer: _Verdicts | None = vars(model).get(_OF_OUTERMOST)
    if outer is not None and outer.latest is not None and not outer.latest.untested:
        return outer.latest
    verdicts: _Verdicts | None = vars(model).get(_OWN)
    if verdicts is not None:
        verdicts.settings.before_call(model)
    if not _needs_verdict(model, arguments, verdicts or outer):
        return verdicts.latest if verdicts else None

    with _checking:
        if _OWN not in vars(model):
            watch(model, outer.thorough if outer else not is_all_stock(model))
        verdicts, shard = vars(model)[_OWN], shard_in(arguments)
        sharded = shard is not None and shard.group is not None
        case = case_of(model, arguments, sharded, model.training, verdicts.settings)
        if case not in verdicts.by_case:
            verdicts.by_case[case] = _check(model, arguments, sharded)
        verdicts.latest = verdicts.by_case[case]
        return verdicts.latest


def _needs_verdict(model: nn.Module, arguments: dict[str, Any], watcher: _Verdicts | None) -> bool:
    """Whether this call must have a verdict of its own case. Otherwise the latest one serves, if there is any."""
    implementation = _implementation(model)
    if settings.active is None or implementation is None or is_presharded(implementation) or in_backward_pass():
        return False
    if not _has_targets(arguments):
        # Such a call may be rank 0's alone, as in generating. It starts only a first check. Ranks must check together,
        # so that cannot wait until one of them really has a packed row.
        has_cache = any(arguments.get(name) is not None for name in CACHE_KEYS)
        if not has_boundaries(arguments) or has_cache or (_OWN in vars(model) and vars(model)[_OWN].latest):
            return False
    if watcher is not None and watcher.thorough:
        return True

    # No set-up has asked for a check, so only code that is not stock gets one.
    if not isinstance(model, PreTrainedModel):
        return False
    if not is_stock_class(model) or (watcher is None and RECORD_KEY in arguments and foreign_forward(model)):
        return True
    asks_for_loss = arguments.get("labels") is not None and arguments.get("shift_labels") is not None
    return asks_for_loss and predicts_tokens(model) and not uses_loss_function(model)


def _check_at_setup(model: nn.Module, asked_for: bool) -> Verdict:
    verdicts, sharded = vars(model)[_OWN], _will_be_sharded()
    verdict = _check(model, {}, sharded, asked_for)
    if not verdict.untested:  # Otherwise the first batch tries again. The weights may be there by then.
        verdicts.latest = verdicts.by_case[case_of(model, {}, sharded, True, verdicts.settings)] = verdict
    return verdict


def _check(model: nn.Module, waiting_call: dict[str, Any], sharded: bool, asked_for: bool = False) -> Verdict:
    host, thorough = next(submodels(model), None), vars(model)[_OWN].thorough
    has_outer_code = thorough and host is not None and (has_outer_forward(model) or has_users_hook(model))
    with_labels = False
    if host is not None and takes_keyword(model, "labels"):
        # Tokens as labels could crash a model that does not predict any, so wait until it is given labels.
        is_safe = host.can_generate() or (waiting_call.get("labels") is not None and _has_targets(waiting_call))
        with_labels = is_safe and (asked_for or has_outer_code or not uses_loss_function(host))
    # Stock attention takes a jump in positions for a boundary, and remote code may index a table of the row's length.
    takes_jumps = host is not None and is_stock_class(host) and is_ours(_implementation(model))
    verdict = check(
        Runner(model, waiting_call, sharded, with_labels),
        training=model.training or not waiting_call or is_all_stock(model),
        has_outer_code=has_outer_code,
        layers=thorough,
        high_positions=asked_for or sharded or takes_jumps,
    )
    if not thorough:
        verdict.outer_loss_fault = verdict.untested = None
    return verdict


def _has_targets(arguments: dict[str, Any]) -> bool:
    return RECORD_KEY in arguments or arguments.get("shift_labels") is not None


def _implementation(model: nn.Module) -> str | None:
    host = next(submodels(model), None)
    return None if host is None else host.config.get_text_config()._attn_implementation


def _will_be_sharded() -> bool:
    state = parallel.current
    return state is not None and state.cp_size > 1 and not state.presharded
