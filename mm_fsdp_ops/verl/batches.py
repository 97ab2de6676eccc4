"""From verl's micro-batch of nested tensors to each token's log-probability, entropy or value."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.utils.model import extract_multi_modal_inputs
from verl.utils.tensordict_utils import get_non_tensor_data

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.patches.transformers.shared_prefixes import default_sharing
from mm_fsdp_ops.patches.transformers.structure import windows_of
from mm_fsdp_ops.sequence.batch import shard_batch
from mm_fsdp_ops.sequence.gather import gather_sequence
from mm_fsdp_ops.training.log_probs import token_log_probs

LEAST_TEMPERATURE = 1e-8
"""verl raises a lower one to this, such as the 0 of a greedy rollout."""
_NEED_LOGITS = {
    "calculate_sum_pi_squared": "Set actor.calculate_sum_pi_squared=false, and choose an estimator without it",
    "distillation_use_topk": "Choose a distillation loss that needs no top-k, such as k3",
}


def policy_outputs(model: Any, micro_batch: TensorDict, replays_routes: bool) -> dict[str, Tensor]:
    """Each result is `[tokens]`, for the whole micro-batch. It is 0 at a sample's last token, which has no target."""
    for flag, remedy in _NEED_LOGITS.items():
        if get_non_tensor_data(micro_batch, flag, False):
            raise UnsupportedError(f"{flag} needs logits, which the engine of mm_fsdp_ops never holds. {remedy}.")
    batch = _packed_row(micro_batch)
    batch |= {"labels": batch["input_ids"], "temperature": _temperature(micro_batch)}
    if replays_routes:
        batch["routed_experts"] = _routed_experts(micro_batch)
    local = _sharded_for(model, batch)
    temperature = local.pop("temperature")
    with_entropy = get_non_tensor_data(micro_batch, "calculate_entropy", False)
    scores = token_log_probs(model, local, temperature=temperature, entropy=with_entropy)
    return {name: gather_sequence(values, local)[0] for name, values in scores._asdict().items() if values is not None}


def critic_outputs(model: Any, micro_batch: TensorDict) -> dict[str, Tensor]:
    local = _sharded_for(model, _packed_row(micro_batch) | {"use_cache": False})
    return {"values": gather_sequence(model(**local).logits, local)[0, :, 0]}


def _sharded_for(model: Any, batch: dict[str, Any]) -> dict[str, Any]:
    return shard_batch(batch, windows=windows_of(model.config), share_prefixes=default_sharing(model))


def _routed_experts(micro_batch: TensorDict) -> Tensor:
    if "routed_experts" not in micro_batch:
        raise InputError(
            "router_replay.mode is R3, but the batch has no routed_experts. Set "
            "actor_rollout_ref.rollout.enable_rollout_routing_replay=true."
        )
    return micro_batch["routed_experts"].values()[None]


def _packed_row(micro_batch: TensorDict) -> dict[str, Any]:
    if get_non_tensor_data(micro_batch, "pad_mode", "no_padding") != "no_padding":
        raise UnsupportedError("The engine of mm_fsdp_ops takes no padded samples. Set data.pad_mode=no_padding.")
    input_ids = micro_batch["input_ids"]
    offsets = input_ids.offsets().to(torch.int32)
    media = extract_multi_modal_inputs(micro_batch.get("multi_modal_inputs", []))
    media.pop("images_seqlens", None)  # It is for verl's count of FLOPs, and would be taken for an image input.
    return {
        "input_ids": input_ids.values()[None],
        # A vision-language model has several axes of positions in front.
        "position_ids": micro_batch["position_ids"].values().unsqueeze(-2),
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets,
        **media,
    }


def _temperature(micro_batch: TensorDict) -> float | Tensor:
    """One number, or `[1, tokens]` if each sample has its own."""
    temperature = micro_batch["temperature"]
    if not isinstance(temperature, Tensor):
        return max(float(temperature), LEAST_TEMPERATURE)
    lengths = micro_batch["input_ids"].offsets().diff()
    return temperature.float().clamp(min=LEAST_TEMPERATURE).repeat_interleave(lengths)[None]
