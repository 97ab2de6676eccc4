"""Keeps FSDP2's gathered weights from outliving a pass that has no backward pass.

FSDP2 puts gathered copies in the place of the stored weights, and puts some of those back only in the backward pass.
Without one, the copies would stay. An optimiser made from them would train nothing, clipping would miss the gradients,
and the next forward pass would not see an optimiser's step.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.utils._pytree import tree_leaves

from mm_fsdp_ops.core.autograd import in_backward_pass
from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.patches.transformers.structure import submodels


def reshard(model: nn.Module) -> None:
    """Put the stored weights back. It needs no collective, but every rank must call it, or none."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def release_after_passes(model: nn.Module) -> None:
    """Call this on the sharded model."""
    passes = _Passes(model)
    model.register_forward_pre_hook(passes.begin, prepend=True)
    model.register_forward_hook(passes.end, always_call=True)
    vars(model)["_call_impl"] = passes.ended_by_interrupts(model._call_impl)
    for state in _states(model):
        for group in _groups(state):
            # The first pass makes tensors that all later ones refill. Made in inference mode, they could not train.
            group.wait_for_unshard = torch.inference_mode(False)(torch.no_grad()(group.wait_for_unshard))
    for part in {model, *submodels(model)}:
        vars(part)["named_parameters"] = functools.partial(passes.stored_weights, part)
    if hasattr(model, "generate"):
        # It calls the embedding and the towers by itself, so the root's weights must be gathered for all of it.
        register_fsdp_forward_method(model, "generate")
        vars(model)["generate"] = passes.as_one(model.generate)  # type: ignore[arg-type]


@dataclass
class _GatheredCopy:
    copy: Tensor
    stored: Tensor
    requires_grad: bool
    """What both had when they were last compared."""


class _Passes:
    def __init__(self, model: nn.Module) -> None:
        self._model, self._depth = model, 0
        self._awaits_backward = False
        """Whether the last pass left weights gathered for a backward pass, which has not come yet."""
        self._places = [(module, name) for module in model.modules() for name in module._parameters]
        self._stored: list[Any] = []
        """What was in each place before that pass."""
        self._copies: list[_GatheredCopy] = []
        """The copies that it left gathered."""

    @torch.compiler.disable
    def begin(self, *_: Any) -> None:
        if self._depth == 0 and not in_backward_pass():
            _require_last_backward_pass_whole(self._model)
            self._sync_requires_grad()
            self._copies = []
            if self._awaits_backward:  # The stored weights may have changed since these were gathered.
                reshard(self._model)
            self._stored = [module._parameters.get(name) for module, name in self._places]
        self._depth += 1

    @torch.compiler.disable
    def end(self, model: nn.Module, args: Any, output: Any) -> None:
        self._depth = max(self._depth - 1, 0)
        if self._depth or in_backward_pass():
            return
        if output is None:  # After an error.
            _leave_forward_pass(self._model)
        self._awaits_backward = torch.is_grad_enabled() and output is not None
        if not self._awaits_backward:
            reshard(self._model)
            return
        for (module, name), stored in zip(self._places, self._stored, strict=True):
            if (copy := module._parameters.get(name)) is not stored and copy is not None:
                self._copies.append(_GatheredCopy(copy, stored, copy.requires_grad))
        for x in tree_leaves(output):
            if type(x) is Tensor and x.grad_fn is not None:
                x.register_hook(self._note_backward_pass)

    def _note_backward_pass(self, grad: Tensor) -> None:
        self._sync_requires_grad()
        self._awaits_backward, self._copies = False, []

    def _sync_requires_grad(self) -> None:
        """A user who freezes or unfreezes a gathered copy, or its stored weight, means both."""
        for each in self._copies:
            changed = each.copy if each.copy.requires_grad != each.requires_grad else each.stored
            each.requires_grad = each.copy.requires_grad = each.stored.requires_grad = changed.requires_grad

    def ended_by_interrupts(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """torch runs the `end` hook after an `Exception`, but not after these."""

        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                return call(*args, **kwargs)
            except (KeyboardInterrupt, SystemExit):
                self.end(self._model, args, None)
                raise

        return run

    def as_one(self, generate: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(generate)
        def run(*args: Any, **kwargs: Any) -> Any:
            self.begin()
            try:
                with torch.no_grad():
                    return generate(*args, **kwargs)
            finally:
                self.end(self._model, args, None)

        return run

    def stored_weights(self, part: nn.Module, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """`named_parameters`. A pass with gradients may still get its backward pass, so its weights stay gathered."""
        named = type(part).named_parameters(part, *args, **kwargs)
        if not self._awaits_backward or self._depth or in_backward_pass():
            return named
        self._sync_requires_grad()
        pairs = zip(self._places, self._stored, strict=True)
        stored_for = {module._parameters.get(name): stored for (module, name), stored in pairs}
        return ((name, stored_for.get(x, x)) for name, x in named)


def _states(model: nn.Module) -> list[Any]:
    return [module._get_fsdp_state() for module in model.modules() if isinstance(module, FSDPModule)]


def _groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # Older releases of torch have one at most.


def _leave_forward_pass(model: nn.Module) -> None:
    """After an error FSDP2 takes the pass to be still running, and would not put the outer weights back."""
    for state in _states(model):
        state._state_ctx.iter_forward_root = None
        for each in state, *_groups(state):
            if each._training_state is TrainingState.FORWARD:
                each._training_state = TrainingState.IDLE


def _require_last_backward_pass_whole(model: Any) -> None:
    if model._get_fsdp_state()._state_ctx.post_backward_final_callback_queued:
        remedy = "Call model.reset_iter_state() and drop the gradients, or start"
        raise UnsupportedError(
            "An error cut the last backward pass short. FSDP2 would finish no later one, and gradients would be lost. "
            f"{remedy if hasattr(model, 'reset_iter_state') else 'Start'} the job again from a checkpoint."
        )
