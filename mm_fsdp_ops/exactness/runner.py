"""Runs a model on one of the checker's batches, forward and backward, as it stands: sharded, wrapped, in any dtype."""

from __future__ import annotations

import contextvars
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from mm_fsdp_ops.distributed import state as parallel
from mm_fsdp_ops.exactness.outputs import POOLER, Layout, Sighting, class_name, results_in
from mm_fsdp_ops.exactness.probes import DOCUMENTS, scattered
from mm_fsdp_ops.exactness.restoring import left_as_found
from mm_fsdp_ops.ops.attention.routing import unrecorded
from mm_fsdp_ops.patches.fusion.swap import foreign_forward
from mm_fsdp_ops.patches.transformers.checkpointing import is_reentrant
from mm_fsdp_ops.patches.transformers.forward import DELIVERED_BY_SCOPE
from mm_fsdp_ops.patches.transformers.loss import loss_and_logits
from mm_fsdp_ops.patches.transformers.structure import submodels, without_balancing_loss
from mm_fsdp_ops.sequence.batch import on_device, place_batch
from mm_fsdp_ops.sequence.plan import plan_sequence
from mm_fsdp_ops.sequence.record import RECORD_KEY, BatchRecord, options_in
from mm_fsdp_ops.sequence.scope import Scope

Results = dict[str, Tensor]
"""Each is `[rows, tokens, values]`. A result for a whole row counts as one token, and the loss as one row too."""
LOSS, HIDDEN, GRADIENT = "loss", "last hidden state", "gradient"

Observer = Callable[[Any, Scope], AbstractContextManager[None]]
"""Runs round each outermost transformers model that a pass calls."""
OBSERVER: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("mm_fsdp_ops.observer", default=None)
"""It is set during the checker's passes."""


def takes_keyword(model: nn.Module, name: str) -> bool:
    parameters = inspect.signature(model.forward).parameters
    if name in parameters or any(item.kind is item.VAR_KEYWORD for item in parameters.values()):
        return True
    return name in DELIVERED_BY_SCOPE and model is next(submodels(model), None) and not foreign_forward(model)


class Runner:
    def __init__(self, model: nn.Module, example: dict[str, Any], sharded: bool) -> None:
        """`example` has the arguments of the call that is waiting for the verdict, if there is one."""
        self.model = model
        self.host: Any = next(submodels(model), None)
        self.name = class_name(self.host or model)
        self.state = parallel.current if sharded else None
        self.device = next(model.parameters(), torch.empty(0)).device
        self._units: list[Any] = [module for module in model.modules() if isinstance(module, FSDPModule)]
        if parallel.current and self._units and self.device.type != "meta":  # The weights may be offloaded.
            self.device = parallel.current.device
        self.differentiates_loss = True
        """Whether a backward pass starts from the loss, if there is one. Otherwise it starts from the results."""
        self._options = _options_of(example)
        self._sightings: dict[str, list[Sighting]] = defaultdict(list)

        # A backward pass would free the weights of a forward pass that is under way, and FSDP1 has none without them.
        self._inside_fsdp = any(_root_in_progress(unit) for unit in self._units)
        has_fsdp1 = any(isinstance(module, FullyShardedDataParallel) for module in model.modules())
        trains = any(weight.requires_grad and not weight.is_inference() for weight in model.parameters())
        self._runs_backward = trains and self.host is not None and not self._inside_fsdp and not has_fsdp1

    @contextmanager
    def session(self) -> Iterator[None]:
        """Make all passes inside this. It leaves the model as it was."""
        # A layer may take another path when it records a graph, and that is the path that trains.
        recording = not any(weight.is_inference() for weight in self.model.parameters())
        with (
            torch.inference_mode(not recording and torch.is_inference_mode_enabled()),
            torch.set_grad_enabled(recording),
            left_as_found(self.model, self.device),
            torch.compiler.set_stance("force_eager"),
        ):
            if is_reentrant(self.model):  # Its backward pass would add to the weights' gradients.
                for module in self.model.modules():
                    if getattr(module, "gradient_checkpointing", False):
                        vars(module)["gradient_checkpointing"] = False
            try:
                yield
            finally:
                for unit in () if self._inside_fsdp else self._units:
                    unit.reshard()  # Or an optimiser that is made next would get gathered weights.

    def run(
        self,
        batch: dict[str, Tensor],
        divisor: float,
        observer: Observer,
        *,
        together: bool = False,
        backward: bool = False,
        balancing: bool = False,
    ) -> tuple[Results, dict[str, Any]]:
        """The results on this rank's part of the batch, and that part. It is sharded only if it is `together`."""

        def in_fresh_context() -> tuple[Results, dict[str, Any]]:
            OBSERVER.set(observer)
            with parallel.using(self.state if together else None), unrecorded():
                local = self._placed(batch, divisor)
                if self.host is not None and not balancing:
                    local |= without_balancing_loss(self.host, local)
                return self._results(local, together, backward and self._runs_backward), local

        return contextvars.Context().run(in_fresh_context)  # Outside the scope of a call that is waiting.

    def layout_of(self, name: str) -> Layout:
        return Layout.of(self._sightings[name]) if name in self._sightings else Layout.OTHER

    def _placed(self, batch: dict[str, Tensor], divisor: float) -> dict[str, Any]:
        shape = batch["input_ids"].shape
        for name, value in self._options.items():
            batch = batch | {name: value.expand(*shape, *value.shape[2:]) if isinstance(value, Tensor) else value}
        planner = plan_sequence if self.state and self.state.ring_engine == "mindspeed" else scattered
        local = on_device(place_batch(batch, planner), self.device)
        if "labels" in batch:
            record = local[RECORD_KEY]
            local["num_items_in_batch"] = record.divisor = record.divisor_with_first_labels = divisor
            record.share_of_step = 0.0  # This leaves out AdaLoRA's regulariser, which is known to be exact.
        return {"use_cache": False} | local

    def _results(self, local: dict[str, Any], together: bool, backward: bool) -> Results:
        shape = tuple(local["input_ids"].shape)
        with ExitStack() as stack:
            hidden = stack.enter_context(_first_output(self.host.base_model)) if self.host else []
            offsets = stack.enter_context(_offset_embeddings(self.host, shape)) if backward else []
            # The weights of FSDP2's root are gathered already if its call is waiting, and its hooks must not run again.
            call = self.model.forward if self._inside_fsdp and isinstance(self.model, FSDPModule) else self.model
            output = call(**{name: value for name, value in local.items() if takes_keyword(self.model, name)})

        outputs = results_in({HIDDEN: hidden[0]} if hidden else {}) | results_in(output)  # A fused loss has no logits.
        outputs = {name: value for name, value in outputs.items() if value.is_floating_point() and name != POOLER}
        if not together:
            for name, value in outputs.items():
                self._sightings[name].append((shape, tuple(value.shape)))
        results = self._laid_out(outputs, shape, DOCUMENTS if together else shape[0])
        loss = loss_and_logits(output)[0] if "labels" in local else None
        if offsets:
            results |= self._gradient(loss, results, offsets[0], local)
        results = {name: value.detach().float() for name, value in results.items()}
        if loss is not None:
            results[LOSS] = loss.detach().float().clone().view(1, 1, 1)
            if local[RECORD_KEY].shard is not None:
                dist.all_reduce(results[LOSS], group=local[RECORD_KEY].shard.group)
        return results

    def _laid_out(self, outputs: dict[str, Tensor], shape: tuple[int, ...], documents: int) -> Results:
        """An output that does not have its usual layout is left out."""
        results = {}
        for name, value in outputs.items():
            layout = self.layout_of(name)
            if layout is Layout.TOKENS_LAST:
                value = value.movedim(-1, 1)
            if layout in (Layout.TOKENS, Layout.TOKENS_LAST) and value.shape[:2] == shape:
                results[name] = value.reshape(*shape, -1)
            elif layout is Layout.ROWS and len(value) == documents:
                results[name] = value.reshape(documents, 1, -1)
        return results

    def _gradient(self, loss: Tensor | None, results: Results, offset: Tensor, local: dict[str, Any]) -> Results:
        """The gradient at the embeddings, which has come through every layer. No weight's gradient is computed."""
        if loss is not None and self.differentiates_loss:
            roots, seeds = [loss], [torch.ones_like(loss)]
        else:  # Every output is a root, since FSDP2 starts its own backward pass from a hook on them.
            roots = [value for value in (*results.values(), loss) if value is not None and value.requires_grad]
            seeds = [_seed(root, local["input_ids"], local[RECORD_KEY]) for root in roots]
        try:
            (gradient,) = torch.autograd.grad(roots, offset, seeds)
        except RuntimeError:  # The model may still train, as with a reentrant checkpoint that cannot be turned off.
            self._runs_backward = False
            _finish_backward_pass(self._units)
            return {}
        return {GRADIENT: gradient.flatten(2)}


def _options_of(example: dict[str, Any]) -> dict[str, Any]:
    """The call's switches, and the first token's value of each further input."""
    tokens = example.get("input_ids") if example.get("input_ids") is not None else example.get("inputs_embeds")
    names = [option.partition("=")[0] for option in options_in(example, tokens.shape[:2])] if tokens is not None else []
    values = {name: example[name] for name in names}
    return {name: value[:1, :1].detach() if isinstance(value, Tensor) else value for name, value in values.items()}


def _seed(root: Tensor, ids: Tensor, record: BatchRecord) -> Tensor:
    """A made-up gradient for a result. It depends on the token alone, and so is the same wherever that lies."""
    if root.shape[:2] != ids.shape or (record.shard is not None and not record.shard.count):
        return torch.zeros_like(root)
    seed = torch.cos(ids[..., None] + torch.arange(root.shape[-1], device=ids.device) * (1.0 + ids[..., None] % 7))
    if record.shard is None:
        seed = seed * torch.from_numpy(record.documents.real).to(seed)[..., None]
    return seed.to(root.dtype)


@contextmanager
def _first_output(module: nn.Module) -> Iterator[list[Any]]:
    found: list[Any] = []

    def keep(module: nn.Module, inputs: Any, output: Any) -> None:
        found.extend(list(results_in(output).values())[:1])

    with module.register_forward_hook(keep):
        yield found


@contextmanager
def _offset_embeddings(host: Any, shape: tuple[int, ...]) -> Iterator[list[Tensor]]:
    """Add a zero to the tokens' embeddings, and yield it. Its gradient is theirs, also if they are frozen."""
    offsets: list[Tensor] = []

    def add(module: nn.Module, inputs: Any, embeddings: Any) -> Any:
        if offsets or not isinstance(embeddings, Tensor) or embeddings.shape[:2] != shape:
            return embeddings
        offsets.append(torch.zeros_like(embeddings, requires_grad=True))
        return embeddings + offsets[0]

    with host.get_input_embeddings().register_forward_hook(add):
        yield offsets


# FSDP2 has no public way to do the next two things. ut/exactness/test_guard.py fails if its names move.


def _root_in_progress(unit: Any) -> bool:
    return unit._get_fsdp_state()._state_ctx.iter_forward_root is not None


def _finish_backward_pass(units: list[Any]) -> None:
    for state in (unit._get_fsdp_state() for unit in units):
        if state._is_root and state._state_ctx.post_backward_final_callback_queued:
            state._root_post_backward_final_callback()
