"""Makes a TRL trainer see each replica as one process: in its loaders, its divisors and its metrics."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mm_fsdp_ops.core.patching import locate
from mm_fsdp_ops.distributed.state import ParallelState
from mm_fsdp_ops.patches.trainers import replicas
from mm_fsdp_ops.patches.trainers.trl import head


class _AcceleratorOfReplicas:
    """Put in front of accelerate's class. The ranks of a replica hold equal values, so each value counts once."""

    parallel_state: ParallelState

    @property
    def num_processes(self) -> int:
        return self.parallel_state.dp_size

    def gather(self, tensors: Any) -> Any:
        everyones = locate("accelerate.utils:gather")(tensors)
        return locate("accelerate.utils:recursively_apply")(self._one_rank_of_each_replica, everyones)

    def reduce(self, tensor: Tensor, reduction: str = "sum", scale: float = 1.0) -> Tensor:
        by_replica = self.gather(tensor[None])
        return scale * (by_replica.mean(0) if reduction == "mean" else by_replica.sum(0))

    def _one_rank_of_each_replica(self, gathered: Tensor) -> Tensor:
        state = self.parallel_state
        return torch.cat(gathered.tensor_split(state.dp_size * state.cp_size)[:: state.cp_size])


@functools.cache
def _class_of_replicas(accelerator_class: type) -> type:
    return type(accelerator_class.__name__, (_AcceleratorOfReplicas, accelerator_class), {})


class ByReplica(replicas.TrainerMixin):
    """The methods that change in each of these trainers."""

    _loads_to_device = True
    _get_ready: Callable[[], None]
    """Runs before the first batch of a training run or an evaluation, when the models are on their device."""
    _is_ready = False
    gather_function: Callable[..., Any]

    @contextmanager
    def _seeing_replicas(self) -> Iterator[None]:
        """Only TRL's own methods get this view. Callbacks, saving and generation keep the real accelerator."""
        accelerator = self.accelerator
        if self._parallel_state.cp_size > 1 and not isinstance(accelerator, _AcceleratorOfReplicas):
            self.accelerator = copy.copy(accelerator)
            self.accelerator.__class__ = _class_of_replicas(accelerator.__class__)
            self.accelerator.parallel_state = self._parallel_state
        try:
            yield
        finally:
            self.accelerator = accelerator

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._is_ready = False
        return super().train(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._is_ready = False
        with self._seeing_replicas():
            self.gather_function = self.accelerator.gather_for_metrics
        return self._stock().evaluation_loop(*args, **kwargs)

    def floating_point_ops(self, inputs: Any) -> int:
        """The trainer adds these up over all ranks."""
        return self._stock().floating_point_ops(inputs) // self._parallel_state.cp_size

    def get_train_dataloader(self) -> Any:
        with self._seeing_replicas():
            return self._stock().get_train_dataloader()

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        make_loader = functools.partial(self._stock()._get_dataloader, replicas.as_one_stream(dataset), *args, **kwargs)
        return self._loader_of_replica(make_loader)

    def _prepare_inputs(self, inputs: Any) -> Any:
        if not self._is_ready:
            self._get_ready()
            self._is_ready = True
        return self._stock()._prepare_inputs(inputs)

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():  # Generation may leave the model in training mode during an evaluation.
            self._require_averaged_gradients(model)
        with self._seeing_replicas():
            return self._stock().compute_loss(self._as_called_by_loss(model), inputs, *args, **kwargs)

    def _as_called_by_loss(self, model: nn.Module) -> Callable[..., Any]:
        return model


class Preferences(ByReplica):
    """DPO and KTO."""

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        self._get_ready()
        with self._seeing_replicas():
            return self._loader_of_replica(functools.partial(self._stock()._precompute_ref_logps, *args, **kwargs))


class Rewards(ByReplica):
    """A classifier gives every rank the scores of all documents, so there is nothing to gather."""

    def _as_called_by_loss(self, model: nn.Module) -> Callable[..., Any]:
        def score(**inputs: Any) -> Any:
            inputs.pop("margin", None)
            packed, _ = head.packed_text(inputs)
            return model(**head.sharded_for(model, packed))

        return score
