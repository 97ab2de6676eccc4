"""Distillation compares whole distributions, so its loss is too large for every rank to compute all of it.

Rank r of R takes the completion columns r, r + R, r + 2R and so on of each row. TRL's own loss runs on those, and the
ranks add up their results.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from mm_fsdp_ops.patches.trainers.trl import head
from mm_fsdp_ops.patches.trainers.trl.rollouts import Rollouts
from mm_fsdp_ops.patches.transformers.structure import submodels, windows_of
from mm_fsdp_ops.sequence.batch import on_device, place_batch
from mm_fsdp_ops.sequence.fetch import Fetch
from mm_fsdp_ops.sequence.plan import checked_windows, plan_sequence
from mm_fsdp_ops.sequence.record import RECORD_KEY
from mm_fsdp_ops.sequence.rows import Padding
from mm_fsdp_ops.sequence.selection import among_zeros
from mm_fsdp_ops.sequence.shard import Shard


class Distillation(Rollouts):
    def _compute_loss(self, student: Any, inputs: dict[str, Any], divisor: Any) -> Any:
        state = self._parallel_state
        ranks, rank = state.cp_size, state.cp_group.rank()
        names: list[str] = [name for name in ("completion_ids", "completion_mask", "tool_mask") if name in inputs]
        completions = {name: F.pad(inputs[name], (0, -inputs[name].shape[1] % ranks)) for name in names}
        if divisor is None:  # In an evaluation. TRL would count only this rank's columns.
            divisor = (inputs["completion_mask"] * inputs.get("tool_mask", 1)).sum().clamp(min=1)

        # TRL hands on the prompt and the completion, joined. So the whole rows travel as the prompt.
        own = {name: columns[:, rank::ranks] for name, columns in completions.items()}
        own["prompt_ids"] = torch.cat([inputs["prompt_ids"], completions["completion_ids"]], 1)
        own["prompt_mask"] = torch.cat([inputs["prompt_mask"], completions["completion_mask"]], 1)
        loss, *statistics = self._stock()._compute_loss(student, inputs | own, divisor)
        if ranks == 1:
            return loss, *statistics

        totals = [result.detach().to(torch.float32, copy=True) for result in (loss, *statistics)]
        for total in totals:
            dist.all_reduce(total, group=state.cp_group)
        # The value is the replica's. The gradient is this rank's part, scaled up since the ranks' are averaged.
        return totals[0] + ranks * (loss - loss.detach()), *totals[1:]

    def _get_last_hidden_state(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, own_columns: int, image_inputs: dict[str, Any]
    ) -> Tensor:
        """`[rows, own_columns, hidden]`: the states that predict this rank's columns."""
        state = self._parallel_state
        rows = {"input_ids": input_ids[:, :-own_columns], "attention_mask": attention_mask[:, :-own_columns]}
        packed, padding = head.packed_text(rows | image_inputs | {"use_cache": False})
        if model is self.accelerator.unwrap_model(self.model):
            local = head.sharded_for(model, packed, may_share=False)
        else:  # A replica skips a teacher that has none of its rows, so this must not wait for the other replicas.
            windows = checked_windows(windows_of(next(submodels(model)).config))
            local = on_device(place_batch(packed, functools.partial(plan_sequence, windows=windows)), state.device)
        with self.accelerator.autocast():
            hidden = head.backbone_of(model)(**local).last_hidden_state[0]

        shard = local[RECORD_KEY].shard or Shard.whole(local[RECORD_KEY].documents)
        predictors = _predictors(padding, own_columns * state.cp_size)
        by_rank = [predictors[:, rank :: state.cp_size].ravel() for rank in range(state.cp_size)]
        fetch = Fetch(shard.held, [tokens[tokens >= 0] for tokens in by_rank], shard.group, state.device)
        own = by_rank[shard.rank]
        places = torch.from_numpy(np.flatnonzero(own >= 0)).to(state.device)
        return among_zeros(fetch(hidden), places, len(own)).unflatten(0, (-1, own_columns))


def _predictors(padding: Padding, columns: int) -> np.ndarray:
    """For each row and each of its last `columns`, the packed token that predicts it, or -1 on padding."""
    packed_index = np.full(padding.shape, -1)
    packed_index.flat[padding.kept] = np.arange(len(padding.kept))
    return np.where(packed_index[:, -columns:] >= 0, packed_index[:, -columns - 1 : -1], -1)
