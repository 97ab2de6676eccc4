"""Expert parallelism: each rank of a group holds some of a layer's experts, and FSDP2 shards those over the groups."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.distributed.splits import factor_pairs
from mm_fsdp_ops.distributed.state import ParallelState
from mm_fsdp_ops.patches.fusion import experts, split_experts
from mm_fsdp_ops.training.gathered import keep_gathered_in_backward


class ExpertLayer(NamedTuple):
    module: Any
    adapters: list[Any]

    def weights(self) -> dict[str, nn.Parameter]:
        return {name: self.module._parameters[name] for name in experts.weight_names(self.module)}

    def other_weights(self) -> set[nn.Parameter]:
        """The weights of its activation or its norm. They serve tokens of all ranks, so they stay whole."""
        return set(self.module.parameters()) - set(self.weights().values())


def find(model: nn.Module, state: ParallelState) -> list[ExpertLayer]:
    """The experts to split, or raise. Nothing is changed."""
    if not state.extra_meshes:
        raise InputError(
            "expert_parallel=True splits the experts over the first of extra_parallel_sizes, and there is none. Call "
            "init_parallel_state(extra_parallel_sizes=[N])."
        )
    found = {name: module for name, module in model.named_modules() if experts.is_experts(module)}
    if not found:
        raise InputError(f"{type(model).__name__} has no experts. Leave expert_parallel out.")
    for name, module in found.items():
        if reason := split_experts.obstacle(module):
            raise UnsupportedError(f"{name} cannot be split among ranks, because {reason}. Leave expert_parallel out.")
    layers = [ExpertLayer(module, split_experts.adapters_on(model, module)) for module in found.values()]
    weights = [weight for layer in layers for weight in layer.weights().values()]
    distinct = set(weights)
    uses = sum(weight in distinct for _, weight in model.named_parameters(remove_duplicate=False))
    if uses > len(distinct):
        raise UnsupportedError(f"Layers of {type(model).__name__} share their experts. Leave expert_parallel out.")
    _, shards, size = state.extra_meshes[0].shape
    _require_even_parts(weights, size, shards * size)
    return layers if size > 1 else []


def _require_even_parts(weights: list[nn.Parameter], size: int, ranks: int) -> None:
    def divides(size: int) -> bool:
        shards = ranks // size
        return size == 1 or all(
            len(weight) % size == 0 and _even_dim(weight, size, shards) is not None for weight in weights
        )

    if not divides(size):
        sizes = [factor for factor, _ in factor_pairs(ranks) if divides(factor)]
        raise InputError(
            f"{len(weights[0])} experts with weights of {tuple(weights[0].shape[1:])} do not divide evenly among "
            f"{size} expert ranks and {ranks // size} shards of each. Make the first of extra_parallel_sizes one of "
            f"{sizes}."
        )


def _even_dim(weight: Tensor, size: int, shards: int) -> int | None:
    """A dimension that divides into `shards`. FSDP2 pads only a first dimension that is not split already."""
    lengths = len(weight) // size, *weight.shape[1:]
    return next((dim for dim in (*range(1, weight.dim()), 0) if lengths[dim] % shards == 0), None)


def shard(layer: ExpertLayer, state: ParallelState, options: dict[str, Any]) -> None:
    """Make the experts a unit of their own, on the ranks that hold the same ones. `options` are the other units'."""
    mesh = state.extra_meshes[0]
    replicas, shards, size = mesh.shape
    for name, weight in layer.weights().items():
        local = weight.detach().chunk(size)[mesh.get_local_rank("extra")].clone()
        split = DTensor.from_local(local, mesh["extra"], [Shard(0)], run_check=False)
        layer.module._parameters[name] = nn.Parameter(split, weight.requires_grad)
    split_experts.install(layer.module, layer.adapters, mesh.get_group("extra"))
    overrides = {
        "mesh": mesh["dp_replicate", "extra_shard"] if replicas > 1 else mesh["extra_shard"],
        "shard_placement_fn": lambda weight: Shard(_even_dim(weight, size, shards) or 0),
        "mp_policy": replace(options["mp_policy"], cast_forward_inputs=False),  # Scores may be fp32 on purpose.
    }
    fully_shard(layer.module, **options | overrides)
    if torch.__version__ < "2.10":  # A shared expert starts the recomputation before this unit's backward pass.
        layer.module.register_forward_pre_hook(keep_gathered_in_backward, prepend=True)
