"""Makes verl's `param_offload` safe for weights whose rows do not divide among the ranks."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from verl.utils.device import get_torch_device


def wait_for_copies_to_host(model: Any) -> None:
    """verl calls `model.to("cpu", non_blocking=True)`, and inside that call FSDP2 pads each short shard on the host.

    FSDP2 would read a copy that has not arrived. A blocking copy would be safe too, but its memory is not pinned.
    """
    stock_apply = model._apply

    def apply(move: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        def move_and_wait(tensor: Tensor) -> Tensor:
            moved = move(tensor)
            if moved.is_cpu and not tensor.is_cpu:
                get_torch_device().synchronize()
            return moved

        return stock_apply(move_and_wait, *args, **kwargs)

    model._apply = apply
