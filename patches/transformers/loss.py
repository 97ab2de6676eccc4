"""The loss of a batch from `shard_batch`: a sum over its shifted targets, over their count on all ranks.

Several heads drop those two keywords in silence, so they are bound to the model's loss function. A loss that does not
come from that function is kept or replaced only if own_loss.py or cross_entropy.py shows that this is exact.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from transformers.loss.loss_utils import LOSS_MAPPING

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.core.patching import Editor
from mm_fsdp_ops.distributed.agreement import on_every_rank
from mm_fsdp_ops.patches.transformers import own_loss, trial
from mm_fsdp_ops.patches.transformers.cross_entropy import is_cross_entropy
from mm_fsdp_ops.patches.transformers.heads import is_classifier
from mm_fsdp_ops.patches.transformers.structure import is_stock
from mm_fsdp_ops.sequence import origin
from mm_fsdp_ops.sequence.counts import Divisor
from mm_fsdp_ops.sequence.documents import IGNORED
from mm_fsdp_ops.sequence.scope import Scope

T = TypeVar("T")
KEYS = ("shift_labels", "num_items_in_batch")
_UNSHIFTED = ("ForMaskedLM", "ForTokenClassification")
_BY_HAND = "Leave out labels, and compute the loss from the logits, which gather_sequence puts back in order."


class Targets:
    """What one forward call's loss is to be made of, and what its loss function has returned."""

    def __init__(self, labels: Tensor, keywords: dict[str, Any]) -> None:
        self.labels, self.keywords = labels, keywords
        self.used = self.relabelled = False
        self._as_given = labels.clone()  # A head may edit them in place.
        self._exact: list[tuple[Tensor, Any]] = []

    def call(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        given = [*args[1:2], kwargs.get("labels"), kwargs.get("shift_labels")]
        self.used = True
        self.relabelled |= not all(self._is_ours(x) for x in given if isinstance(x, Tensor))
        loss = function(*args, **kwargs | self.keywords)
        if function in LOSS_MAPPING.values():
            self._note(loss)
        return loss

    @torch.compiler.disable
    def _is_ours(self, x: Tensor) -> bool:
        ours = self.labels, self.keywords["shift_labels"]
        return any(x is y for y in ours) or any(torch.equal(x.flatten(), y.flatten().to(x.device)) for y in ours)

    @torch.compiler.disable
    def _note(self, loss: Tensor) -> None:
        self._exact.append((loss, loss.clone() if loss.is_inference() else loss._version))

    def _came_from_the_function(self, loss: Any) -> bool:
        """A term that is added in place leaves the same tensor."""
        stamps = (stamp for x, stamp in self._exact if x is loss)
        return any(torch.equal(loss, stamp) if loss.is_inference() else loss._version == stamp for stamp in stamps)

    @torch.compiler.disable
    def made_exact(
        self,
        output: Any,
        model: Any,
        scope: Scope,
        arguments: dict[str, Any],
        forward: Callable[..., Any],
        balanced: bool,
    ) -> Any:
        """`balanced` says that the output has a balancing loss which is exact."""
        loss, _ = own_loss.loss_and_logits(output)
        stock = is_stock(forward) and "_loss_function" not in vars(model)
        if loss is None or (trial.is_running() and not stock):
            return output
        # A stock head does the same with any data, so it needs no agreement, and its steps are spared the collective.
        together = not stock and origin.is_marked(arguments)
        settled = (balanced and stock and self.used) or self._came_from_the_function(loss)
        test = None if stock else own_loss.SumTest(model, forward, scope, arguments)
        if test and together:
            test.narrow_to(loss)

        def first_look() -> tuple[None, list[bool]]:
            if self.relabelled or not (stock or self._has_its_labels(model)):
                _refuse(scope, "changes its labels after they were shifted and counted")
            return None, [not settled, not settled and test is not None and test.is_due()]

        def second_look() -> tuple[Any, list[bool]]:
            is_exact = settled or (test is not None and test.has_passed())
            return output if is_exact else self._replaced_or_kept(output, model, scope, stock, together), []

        _, (unsettled, due) = _agreed(first_look, 2, together)
        if test and due:
            test.run()
        return _agreed(second_look, 0, together)[0] if unsettled else output

    def _replaced_or_kept(self, output: Any, model: Any, scope: Scope, stock: bool, together: bool) -> Any:
        loss, logits = own_loss.loss_and_logits(output)
        assert loss is not None
        count = self.keywords.get("num_items_in_batch", 1)
        if logits is not None and is_cross_entropy(loss, logits, self._readings(model), count, stock):
            function = LOSS_MAPPING[model.loss_type if model.loss_type in _UNSHIFTED else "ForCausalLM"]
            sizes = {"vocab_size": logits.shape[-1], "config": model.config}
            return own_loss.with_loss(output, function(logits=logits, labels=self.labels, **sizes, **self.keywords))
        # A term beside the loss function's is averaged over the replicas, but would be added for each micro-batch.
        counts_once = self.used and (count.share == 1 if isinstance(count, Divisor) else not together)
        if not (scope.rows_are_documents() and (counts_once or self._is_the_whole_step(model))):
            _refuse(scope, "computes a loss of its own that may be no sum over tokens")
        return output

    def _has_its_labels(self, model: Any) -> bool:
        if model.loss_type in _UNSHIFTED:  # Such a loss reads the labels themselves, and only their count is fixed.
            return torch.equal(self.labels == IGNORED, self._as_given == IGNORED)
        return self.labels is self.keywords["shift_labels"] or torch.equal(self.labels, self._as_given)

    def _readings(self, model: Any) -> list[Tensor]:
        """The targets that a head may have taken from the labels. BART's decoder, for one, does not shift them."""
        if model.loss_type in _UNSHIFTED:
            return [self.labels]
        unshifted = [self.labels] * (model.loss_type == "ForCausalLM" and is_stock(type(model).forward))
        return [_shifted(self.labels), self.keywords["shift_labels"], *unshifted]

    def _is_the_whole_step(self, model: Any) -> bool:
        targets = self.labels if model.loss_type in _UNSHIFTED else self.keywords["shift_labels"]
        count = max(int((targets != IGNORED).sum()), 1)
        return float(self.keywords.get("num_items_in_batch", count)) == count


_targets: ContextVar[Targets | None] = ContextVar("mm_fsdp_ops.targets", default=None)


def current_targets() -> Targets | None:
    """Those of the forward call that is running."""
    return _targets.get()


def install(editor: Editor) -> None:
    def binding(stock: Any) -> property:
        return property(lambda model: _bound(stock.fget(model)), stock.fset)

    editor.wrap("transformers.modeling_utils:PreTrainedModel.loss_function", binding)


@torch.compiler.disable
def _bound(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    targets = _targets.get()
    return function if targets is None else functools.partial(targets.call, function)


@contextmanager
def supplied(model: Any, scope: Scope, arguments: dict[str, Any]) -> Iterator[Targets | None]:
    """Bind the targets to every loss function for one forward call. It yields them to the outermost such call."""
    targets = _read(model, scope, arguments)
    if targets is None:
        yield None
        return
    token = _targets.set(targets)
    try:
        yield targets
    finally:
        _targets.reset(token)


@torch.compiler.disable
def _read(model: Any, scope: Scope, arguments: dict[str, Any]) -> Targets | None:
    """This may correct the targets in `arguments`."""
    labels = arguments.get("labels")
    if labels is None or _targets.get() is not None or is_classifier(model):
        return None
    missing = [key for key in KEYS if arguments.get(key) is None]
    if missing and scope.boundaries.shard is not None:
        raise InputError(
            f"{scope.model} got a shard with labels but no {missing[0]}, so its loss would be the shard's own. Give "
            "shard_batch a label for each token, and pass its whole result to the model."
        )
    if "shift_labels" in missing:
        return None
    if arguments.get("ignore_index") not in (None, IGNORED) and origin.is_marked(arguments):
        raise InputError(
            f"{scope.model} got ignore_index={arguments['ignore_index']}, but shard_batch marks and counts targets by "
            f"{IGNORED}. Set the labels to ignore to {IGNORED} before shard_batch, and leave out ignore_index."
        )
    divisor = arguments.get("num_items_in_batch")
    if model.config.is_encoder_decoder:
        raise UnsupportedError(
            f"shard_batch counts labels as a causal LM predicts them, and {scope.model} is none. {_BY_HAND}"
        )
    if model.loss_type in _UNSHIFTED and isinstance(divisor, Divisor):
        labels = arguments["labels"] = _with_first_labels(labels, divisor)
        arguments["num_items_in_batch"] = divisor.counting_first_labels()
    added = labels.shape[-1] - arguments["shift_labels"].shape[-1]
    # Prompt tuning has put tokens in front, and the last of them predicts the row's first label.
    if added > 0 and model.loss_type not in _UNSHIFTED:
        arguments["shift_labels"] = torch.cat([labels[:, 1 : added + 1], arguments["shift_labels"]], 1)
        if isinstance(divisor, Divisor):
            arguments["num_items_in_batch"] = divisor.counting_first_labels()
    return Targets(labels, {key: arguments[key] for key in KEYS if key not in missing})


def _with_first_labels(labels: Tensor, divisor: Divisor) -> Tensor:
    if divisor.unshifted is None:
        return labels
    changed, real = (x.to(labels.device) for x in divisor.unshifted)
    added = labels.shape[-1] - real.shape[-1]  # By prompt tuning.
    return torch.cat([labels[:, :added], torch.where(changed, real, labels[:, added:])], 1)


def _agreed(work: Callable[[], tuple[T, list[bool]]], width: int, together: bool) -> tuple[T, list[bool]]:
    """The result of `work`, and whether each of its flags is set on any rank. If it refuses on one, all raise."""
    if not together:
        return work()
    result, flags = on_every_rank(work, width)
    return result, [bool(x.any()) for x in flags]


def _refuse(scope: Scope, cause: str) -> NoReturn:
    raise UnsupportedError(
        f"{scope.model} {cause}, so the loss would not be exact on this batch. Make it a sum over the tokens whose "
        f"shift_labels is not {IGNORED}, divided by num_items_in_batch; both come as keywords. Or leave "
        "out labels, and compute the loss from the logits, which gather_sequence puts back in order."
    )


def _shifted(labels: Tensor) -> Tensor:
    return torch.nn.functional.pad(labels[..., 1:], (0, 1), value=IGNORED)
