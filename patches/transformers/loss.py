"""The loss of a batch from `shard_batch`: a sum over its `shift_labels`, divided by `num_items_in_batch`.

Several heads drop those two keywords in silence, so they are bound to the model's loss function. A loss that comes
straight from that function is exact. Any other is kept or replaced only on the checker's verdict, or else refused.
"""

from __future__ import annotations

import functools
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from enum import Enum, auto
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn import functional

from mm_fsdp_ops.core.autograd import in_backward_pass
from mm_fsdp_ops.core.devices import sent_to
from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.core.patching import Editor
from mm_fsdp_ops.patches.transformers.cross_entropy_spy import CrossEntropySpy
from mm_fsdp_ops.patches.transformers.heads import is_classifier
from mm_fsdp_ops.patches.transformers.hooks import add_hook
from mm_fsdp_ops.patches.transformers.structure import is_stock_head
from mm_fsdp_ops.patches.transformers.targets import UNSHIFTED, Targets, refuse_weights
from mm_fsdp_ops.sequence.cpu_copies import values_on_cpu
from mm_fsdp_ops.sequence.documents import IGNORED
from mm_fsdp_ops.sequence.record import BatchRecord
from mm_fsdp_ops.sequence.scope import Scope
from mm_fsdp_ops.sequence.weights import MEANT_FOR_THE_LOSS, refuse_unseen_keys

KEYS = ("shift_labels", "num_items_in_batch")
WEIGHT_KEYS = "shift_weights", "loss_weights"
_WEIGHING_NAMES = re.compile(f"{MEANT_FOR_THE_LOSS.pattern}|^weights?$")
MAKE_IT_A_SUM = (
    f"Make it a sum over the tokens whose shift_labels is not {IGNORED}, divided by num_items_in_batch; both come as "
    "keywords."
)
_HAD_TARGETS, _HAD_WEIGHTS = "_mm_fsdp_ops_had_targets", "_mm_fsdp_ops_had_weights"
_BY_HAND = "leave out labels, and compute the loss from the logits, which gather_sequence puts back in order."


class OwnLoss(Enum):
    """What the checker has found a head's own loss to be."""

    SUM = auto()
    """The right sum, as a fused loss is. It is kept."""
    CROSS_ENTROPY = auto()
    """The plain cross entropy of the logits that the head returns. It is replaced by the exact one."""
    CROSS_ENTROPY_CALL = auto()
    """The same, and nothing but one call of torch's `cross_entropy`. That call is skipped too."""
    UNKNOWN = auto()
    """The checker is looking at it now."""


_targets: ContextVar[Targets | None] = ContextVar("mm_fsdp_ops.targets", default=None)


def current_targets() -> Targets | None:
    """Those of the forward call that is running."""
    return _targets.get()


def install(editor: Editor) -> None:
    def binding(stock: Any) -> property:
        return property(lambda model: _bound(model, stock.fget(model)), stock.fset)

    editor.wrap("transformers.modeling_utils:PreTrainedModel.loss_function", binding)
    add_hook(editor, "loss", _with_targets)


@torch.compiler.disable
def _bound(model: Any, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    targets = _targets.get()
    if not in_backward_pass():
        vars(model)[_HAD_TARGETS] = targets is not None
        vars(model)[_HAD_WEIGHTS] = targets is not None and targets.weights is not None
    elif targets is None and vars(model).get(_HAD_TARGETS):
        return functools.partial(_recomputed, model, function)
    return function if targets is None else functools.partial(targets.call, function)


def _recomputed(model: Any, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """A checkpoint calls the loss function again after the forward call, when nothing is bound to it."""
    if vars(model)[_HAD_WEIGHTS]:
        refuse_weights(type(model).__name__, "calls its loss function in a checkpoint")
    if any(kwargs.get(key) is None for key in KEYS):
        refuse(type(model).__name__, "calls its loss function in a checkpoint, and does not pass it its keywords")
    return function(*args, **kwargs)


@contextmanager
def _with_targets(model: Any, scope: Scope, arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Only the outermost call that is given labels has targets. They serve every loss function inside it."""
    targets = _read_targets(model, scope, arguments)
    if targets is None:
        yield {}
        return
    if targets.weights is not None:
        scope.after_forward.append(functools.partial(_note_weighted_loss, scope))
    scope.after_forward.append(functools.partial(_with_exact_loss, targets, scope))
    token = _targets.set(targets)
    labels = targets.spy.attached_to(targets.labels) if targets.spy else targets.labels
    try:
        with _logits_in_fp32(model) if scope.outermost.own_loss is OwnLoss.CROSS_ENTROPY else nullcontext():
            named = {"shift_weights": targets.weights} if "shift_weights" in scope.parameters else {}
            yield targets.keywords | named | {"labels": labels}
    finally:
        _targets.reset(token)


@torch.compiler.disable
def _logits_in_fp32(model: Any) -> Any:
    """Such a head's loss is compared with the plain one in each call, and in bf16 a difference would not show."""
    layer = model.get_output_embeddings()
    return nullcontext() if layer is None else layer.register_forward_hook(lambda _, __, logits: logits.float())


@torch.compiler.disable
def _read_targets(model: Any, scope: Scope, arguments: dict[str, Any]) -> Targets | None:
    labels, record = arguments.get("labels"), scope.outermost.record
    has_weights = any(arguments.get(name) is not None for name in WEIGHT_KEYS)
    if has_weights and scope.outer is None and model.base_model is model and not model.can_generate():
        raise UnsupportedError(
            f"{scope.model} got the targets' weights, but has no loss. So its caller, such as TRL's or Liger's fused "
            "head, would not follow loss_weights, or count a shared token once for each document. If that caller is "
            "yours, take shift_weights out of the batch and apply it. Or leave out loss_weights and share_prefixes."
        )
    if labels is None or _targets.get() is not None or is_classifier(model):
        return None
    keywords = {key: arguments[key] for key in KEYS if arguments.get(key) is not None}
    for key in KEYS:
        if key not in keywords and scope.boundaries.shard is not None:
            raise InputError(
                f"{scope.model} got a shard with labels but no {key}, so its loss would be the shard's own. Give "
                "shard_batch a label for each token, and pass its whole result to the model."
            )
    if scope.outer is None and is_stock_head(model):
        refuse_unseen_keys(arguments, scope.parameters, _WEIGHING_NAMES)
    weights = _weights_in(scope, arguments)
    if weights is not None:
        keywords.setdefault("shift_labels", functional.pad(labels[:, 1:], (0, 1), value=IGNORED))
        if (
            model.loss_type in UNSHIFTED
            or not weights.shape == keywords["shift_labels"].shape == labels.shape == scope.shape
        ):
            refuse_weights(scope.model, "does not predict each next token of the batch as it was given")
    if "shift_labels" not in keywords:
        return None
    if arguments.get("ignore_index") not in (None, IGNORED) and record is not None:
        raise InputError(
            f"{scope.model} got ignore_index={arguments['ignore_index']}, but shard_batch marks and counts targets by "
            f"{IGNORED}. Set the labels to ignore to {IGNORED} before shard_batch, and leave out ignore_index."
        )
    if model.config.is_encoder_decoder:
        raise UnsupportedError(
            f"shard_batch counts labels as a causal LM predicts them, and {scope.model} is none. So {_BY_HAND}"
        )

    # Two kinds of model also predict a row's first label: one that does not shift, and one under prompt tuning.
    virtual_tokens = labels.shape[-1] - keywords["shift_labels"].shape[-1]
    is_unshifted = model.loss_type in UNSHIFTED
    if virtual_tokens > 0 and not is_unshifted:
        keywords["shift_labels"] = torch.cat([labels[:, 1 : virtual_tokens + 1], keywords["shift_labels"]], 1)
    if (is_unshifted or virtual_tokens > 0) and record is not None and record.has_divisor(arguments):
        keywords["num_items_in_batch"] = record.divisor_with_first_labels
        if is_unshifted:
            labels = _with_first_labels(labels, record)

    targets = Targets(model, labels, keywords, weights)
    if scope.outermost.own_loss in (OwnLoss.CROSS_ENTROPY_CALL, OwnLoss.UNKNOWN):
        targets.spy = CrossEntropySpy(labels, skips=scope.outermost.own_loss is OwnLoss.CROSS_ENTROPY_CALL)
    return targets


def _weights_in(scope: Scope, arguments: dict[str, Any]) -> Tensor | None:
    """The weight of the target that each token predicts."""
    record, (shifted, weights) = scope.outermost.record, map(arguments.get, WEIGHT_KEYS)
    if weights is not None and "loss_weights" not in scope.parameters:
        if record is not None:
            raise InputError("loss_weights was added after shard_batch. Put it in the batch before that.")
        return weights.roll(-1, -1)
    if record is None or not record.has_returned("shift_weights"):
        return shifted
    if shifted is None:
        raise InputError(f"{scope.model} got labels but no shift_weights. Pass it the whole result of shard_batch.")
    return record.exact_values("shift_weights", shifted)


def _with_first_labels(labels: Tensor, record: BatchRecord) -> Tensor:
    if record.unshifted_labels is None:
        return labels
    real = sent_to(labels.device, record.unshifted_labels)
    was_dropped = real != sent_to(labels.device, record.on_host("labels"))
    virtual_tokens = labels.shape[-1] - real.shape[-1]
    return torch.cat([labels[:, :virtual_tokens], torch.where(was_dropped, real, labels[:, virtual_tokens:])], 1)


@torch.compiler.disable
def _with_exact_loss(targets: Targets, scope: Scope, output: Any) -> Any:
    loss, logits = loss_and_logits(output)
    call = scope.outermost
    if loss is None or call.own_loss is OwnLoss.UNKNOWN:
        return output
    if targets.were_changed():
        refuse(scope.model, "changes its labels after they were shifted and counted")

    if targets.spy is not None and targets.spy.result is not None:
        if logits is None or not targets.spy.gave(loss):
            refuse(scope.model, "computes a loss of its own that has changed since it was checked (see check_model)")
        return with_loss(output, targets.exact_loss(logits))
    if targets.came_from_function(loss):
        return output
    reads_weights = targets.weights is None or "shift_weights" in scope.parameters
    if call.own_loss is OwnLoss.SUM:
        return output if reads_weights else refuse_weights(scope.model, "computes a loss of its own")
    if call.has_exact_balancing_loss and targets.function_was_called and is_stock_head(targets.model):
        return output
    if call.own_loss is OwnLoss.CROSS_ENTROPY and logits is not None and not _is_sum_of_terms(loss):
        # The head has computed it, perhaps with a mask or weights that only this batch brings. So it is compared.
        with torch.no_grad():
            is_plain = targets.equal_cross_entropy(loss, logits) is not None
        if is_plain:
            return with_loss(output, targets.exact_loss(logits))

    if not reads_weights:
        refuse_weights(scope.model, "computes a loss of its own")
    predicted = targets.labels if targets.model.loss_type in UNSHIFTED else targets.keywords["shift_labels"]
    divisor = targets.keywords.get("num_items_in_batch")
    if scope.rows_are_documents() and is_right_as_it_is(call.record, predicted, divisor, targets.function_was_called):
        return output
    refuse(scope.model)


@torch.compiler.disable
def _note_weighted_loss(scope: Scope, output: Any) -> Any:
    (loss, _), record = loss_and_logits(output), scope.outermost.record
    if loss is not None and record is not None:
        record.weighted_loss = weakref.ref(loss), 0 if loss.is_inference() else loss._version
    return output


def require_weighted_loss(name: str, record: BatchRecord, output: Any) -> None:
    """For the output of a wrapper, or of another library's forward, which may have made or changed the loss."""
    loss, _ = loss_and_logits(output)
    reference, version = record.weighted_loss or (lambda: None, 0)
    if loss is not None and (reference() is not loss or (not loss.is_inference() and loss._version != version)):
        refuse_weights(name, "has a wrapper, a hook or a replaced forward that computes or changes its loss")


def is_right_as_it_is(record: BatchRecord | None, predicted: Tensor, divisor: Any, is_extra_term: bool) -> bool:
    """Whether a loss that is no sum over targets is still the user's loss, on a batch that is not sharded.

    An extra term beside the right sum is averaged over the replicas, but would be added for each micro-batch. Any other
    loss needs this rank's batch to be the whole step.
    """
    if is_extra_term and record is None:
        return True
    if is_extra_term and record is not None and record.has_divisor({"num_items_in_batch": divisor}):
        return record.share_of_step == 1
    return divisor is None or float(divisor) == max(int((values_on_cpu(predicted) != IGNORED).sum()), 1)


def refuse(model: str, cause: str = "computes a loss of its own that may be no sum over tokens") -> NoReturn:
    raise UnsupportedError(f"{model} {cause}. The loss would not be exact on this batch. {MAKE_IT_A_SUM} Or {_BY_HAND}")


def loss_and_logits(output: Any) -> tuple[Tensor | None, Tensor | None]:
    if isinstance(output, dict):
        return output.get("loss"), output.get("logits")
    items = list(output) if isinstance(output, tuple | list) else [output]
    loss, logits = [*items, None, None][:2]
    is_loss = isinstance(loss, Tensor) and loss.numel() == 1
    return loss if is_loss else None, logits if isinstance(logits, Tensor) else None


def with_loss(output: Any, loss: Tensor) -> Any:
    if not isinstance(output, dict):
        return loss, *output[1:]
    output["loss"] = loss
    return output


def _is_sum_of_terms(loss: Tensor) -> bool:
    """Whether its last step joins two trained values, as when a schedule has added a term since the check."""
    last_step = loss.grad_fn
    if last_step is None or isinstance(last_step, BackwardCFunction):  # A compiled graph has many inputs.
        return False
    return sum(source is not None for source, _ in last_step.next_functions) > 1
