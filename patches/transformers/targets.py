"""What one forward call's loss is to be made of, and what the head has done with that."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional
from transformers.loss.loss_utils import LOSS_MAPPING

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.patches.transformers.cross_entropy_spy import CrossEntropySpy
from mm_fsdp_ops.patches.transformers.structure import is_stock, is_stock_head
from mm_fsdp_ops.sequence.documents import IGNORED

UNSHIFTED = ("ForMaskedLM", "ForTokenClassification")
"""The kinds of loss in which a token predicts its own label."""
FP32_TOLERANCE = 3e-5


class Targets:
    def __init__(self, model: Any, labels: Tensor, keywords: dict[str, Any], weights: Tensor | None) -> None:
        self.model, self.labels, self.keywords = model, labels, keywords
        self.weights = weights
        """Shaped like `shift_labels`, unless every target counts once."""
        self.function_was_called = False
        self.spy: CrossEntropySpy | None = None
        self._labels_as_given = None if is_stock_head(model) else labels.clone()
        self._labels_version = None if labels.is_inference() else labels._version
        self._got_other_labels = False
        self._results: list[tuple[Tensor, int | Tensor]] = []

    def call(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """Stands in for the model's loss function."""
        self._note_call([*args[1:2], kwargs.get("labels"), kwargs.get("shift_labels")])
        if self.weights is None:
            loss = function(*args, **kwargs | self.keywords)
        elif function is LOSS_MAPPING["ForCausalLM"]:
            loss = self._weighted_loss(args[0] if args else kwargs["logits"])
        else:
            refuse_weights(type(self.model).__name__, "has a loss function that is not the usual one of a causal LM")
        if function in LOSS_MAPPING.values() and isinstance(loss, Tensor):  # VeOmni's entries return tuples.
            self._note_result(loss)
        return loss

    @torch.compiler.disable
    def _weighted_loss(self, logits: Tensor) -> Tensor:
        assert self.weights is not None
        targets = self.keywords["shift_labels"].flatten().to(logits.device)
        rows = logits.to(torch.promote_types(logits.dtype, torch.float32)).reshape(-1, logits.shape[-1])
        total = (
            functional.cross_entropy(rows, targets, reduction="none") * self.weights.flatten().to(rows.device)
        ).sum()
        divisor = self.keywords.get("num_items_in_batch")
        if divisor is None:
            return total / (targets != IGNORED).sum().clamp(min=1)
        return total / (divisor.to(total.device) if isinstance(divisor, Tensor) else divisor)

    def exact_loss(self, logits: Tensor) -> Tensor:
        if self.weights is not None:
            return self._weighted_loss(logits)
        function = LOSS_MAPPING[self.model.loss_type if self.model.loss_type in UNSHIFTED else "ForCausalLM"]
        sizes = {"vocab_size": logits.shape[-1], "config": self.model.config}
        return function(logits=logits, labels=self.labels, **sizes, **self.keywords)

    def equal_cross_entropy(self, loss: Tensor, logits: Tensor | None) -> Tensor | None:
        """The plain cross entropy that has this loss's value, in any way but the right one that a head may take it."""
        model, labels, shift_labels = self.model, self.labels, self.keywords["shift_labels"]
        if logits is None or logits.shape[:-1] != labels.shape:
            return None
        readings = [labels]
        if model.loss_type not in UNSHIFTED:
            readings = [functional.pad(labels[:, 1:], (0, 1), value=IGNORED), shift_labels]
            if model.loss_type == "ForCausalLM" and is_stock(type(model).forward):
                readings.append(labels)  # BART's decoder, for one, does not shift.
        for reading in readings:
            in_range = reading.flatten().clamp(max=logits.shape[-1] - 1)
            total = functional.cross_entropy(logits.float().flatten(0, 1), in_range, reduction="sum")
            divisors = [(reading != IGNORED).sum()]
            if reading is not shift_labels:
                divisors.append(self.keywords.get("num_items_in_batch", 1))
            for divisor in divisors:
                if is_close(loss, total / divisor, loss.dtype, logits.dtype):
                    return (total / divisor).to(logits.dtype)
        return None

    def came_from_function(self, loss: Tensor) -> bool:
        """A term that is added in place leaves the same tensor, so its version counts too."""
        for result, stamp in self._results:
            if result is loss:
                return torch.equal(loss, stamp) if isinstance(stamp, Tensor) else loss._version == stamp
        return False

    def were_changed(self) -> bool:
        """Whether the head has used other labels, or has edited these in place."""
        labels, before = self.labels, self._labels_as_given
        is_unwritten = not labels.is_inference() and labels._version == self._labels_version
        if self._got_other_labels or before is None or is_unwritten or labels is self.keywords["shift_labels"]:
            return self._got_other_labels
        if self.model.loss_type in UNSHIFTED:  # Such a loss reads the labels themselves, and only their count is fixed.
            return not torch.equal(labels == IGNORED, before == IGNORED)
        return not torch.equal(labels, before)

    @torch.compiler.disable
    def _note_call(self, given: list[Any]) -> None:
        self.function_was_called = True
        ours = self.labels, self.keywords["shift_labels"]
        for labels in given:
            if isinstance(labels, Tensor) and not any(labels is known for known in ours):
                flat = labels.flatten()
                self._got_other_labels |= not any(torch.equal(flat, known.flatten().to(flat.device)) for known in ours)

    @torch.compiler.disable
    def _note_result(self, loss: Tensor) -> None:
        self._results.append((loss, loss.clone() if loss.is_inference() else loss._version))


def refuse_weights(name: str, problem: str) -> NoReturn:
    raise UnsupportedError(
        f"{name} {problem}, so its loss would not follow loss_weights, or count a shared token once for each document. "
        "Give your forward the parameter shift_weights, and multiply each target's term by it. Or leave out "
        "loss_weights and share_prefixes."
    )


def is_close(actual: Tensor, wanted: Tensor, *dtypes: torch.dtype) -> bool:
    """Within the rounding of these dtypes. With no targets a mean is NaN, which counts as zero."""
    tolerance = max(FP32_TOLERANCE, *(4 * torch.finfo(dtype).eps for dtype in dtypes))
    actual, wanted = (values.detach().cpu().double().nan_to_num() for values in (actual, wanted))
    return bool((actual - wanted).norm() <= tolerance * wanted.norm())
