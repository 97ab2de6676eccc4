"""Makes every language-model head use pre-shifted labels and their divisor. Several drop both in silence."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from mm_fsdp_ops.core.errors import UnsupportedError

KEYS = ("shift_labels", "num_items_in_batch")


@contextmanager
def supplied(model: Any, arguments: dict[str, Any]) -> Iterator[Callable[[Any], Any]]:
    """Bind both to the model's loss function for one forward, and yield what to pass the forward's output through."""
    if arguments.get("shift_labels") is None or arguments.get("labels") is None:
        yield lambda output: output
        return
    targets = {key: arguments[key] for key in KEYS if arguments.get(key) is not None}
    loss_function, custom = model.loss_function, vars(model).get("_loss_function")
    used = False

    def bound(*args: Any, **kwargs: Any) -> Any:
        nonlocal used
        used = True
        return loss_function(*args, **kwargs | targets)

    def with_exact_loss(output: Any) -> Any:
        if used:
            return output
        if not isinstance(output, dict):
            raise UnsupportedError(f"{type(model).__name__} ignores shift_labels. Call it with return_dict=True.")
        # A head with a cross entropy of its own. Fused losses, which return no logits, read the keywords themselves.
        if (logits := output.get("logits")) is not None:
            output["loss"] = bound(logits=logits, labels=arguments["labels"], vocab_size=logits.shape[-1])
        return output

    vars(model)["_loss_function"] = bound  # What the loss_function property returns, when it is set.
    try:
        yield with_exact_loss
    finally:
        del vars(model)["_loss_function"]
        if custom is not None:
            vars(model)["_loss_function"] = custom
