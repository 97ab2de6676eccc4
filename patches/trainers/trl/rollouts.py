"""Trainers that generate their own batches: GRPO, RLOO and distillation.

Generation and rewards stay data-parallel over all ranks, so no rank idles and no answer is generated twice. Each rank
takes a slice of its replica's prompts, and the replica pools the answers before any model scores them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.distributed.agreement import of_every_rank
from mm_fsdp_ops.patches.trainers.replicas import refuse_first
from mm_fsdp_ops.patches.trainers.trl.by_replica import ByReplica

_PADDED_WITH = {"sampling_mask": -1, "tool_mask": 1}
"""As TRL pads them. Tokens get the tokenizer's padding, and all else 0."""


def obstacles(trainer: Any, rows_per_generation: int, replicas: int, ranks_per_replica: int) -> Iterator[str]:
    """The batch sizes that cannot be shared out. `rows_per_generation` is a replica's."""
    if rows_per_generation % ranks_per_replica:
        yield (
            f"{rows_per_generation} answers in each generation of a replica, since its {ranks_per_replica} ranks "
            f"generate equal shares. Make per_device_train_batch_size x gradient_accumulation_steps (or "
            f"steps_per_generation, if you set it) a multiple of {ranks_per_replica}."
        )
    group = getattr(trainer, "num_generations", 1)
    if rows_per_generation * replicas % group:
        yield (
            f"num_generations={group} with {rows_per_generation * replicas} answers in each generation. "
            f"per_device_train_batch_size counts for a replica of {ranks_per_replica} ranks, so multiply it or "
            f"gradient_accumulation_steps by {ranks_per_replica}."
        )
    if trainer.eval_dataset is not None:
        yield from _evaluation_obstacles(trainer, replicas, ranks_per_replica)


def _evaluation_obstacles(trainer: Any, replicas: int, ranks_per_replica: int) -> Iterator[str]:
    rows, group = trainer.args.per_device_eval_batch_size, getattr(trainer, "num_generations_eval", 1)
    multiple = math.lcm(ranks_per_replica, group // math.gcd(group, replicas))
    if rows % multiple:
        yield (
            f"per_device_eval_batch_size={rows}, which counts for a replica. Its ranks generate equal shares, and the "
            f"replicas together need whole groups of answers. Make it a multiple of {multiple}."
        )


class Rollouts(ByReplica):
    _tokenizer: Any
    _is_generating = False
    _own_random_state: Tensor | None = None

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        state = self._parallel_state
        refuse_first(_evaluation_obstacles(self, state.dp_size, state.cp_size))
        return super().evaluation_loop(*args, **kwargs)

    def _prepare_inputs(self, prompts: Any) -> Any:
        try:
            return super()._prepare_inputs(prompts)
        finally:
            if self._own_random_state is not None:
                torch.set_rng_state(self._own_random_state)
                self._own_random_state = None

    def _generate_and_score_completions(self, prompts: list[dict[str, Any]]) -> dict[str, Any]:
        state = self._parallel_state
        if state.cp_size == 1:
            return self._stock()._generate_and_score_completions(prompts)
        # The last batch of an evaluation may be short. It holds whole groups, so repeating it keeps every mean.
        prompts = prompts * (state.cp_size // math.gcd(len(prompts), state.cp_size))
        self._is_generating = True
        try:
            answers = self._stock()._generate_and_score_completions(prompts[self._own_rows(len(prompts))])
        finally:
            self._is_generating = False
        self._borrow_random_state()
        return self._pooled(answers)

    def _borrow_random_state(self) -> None:
        """TRL next shuffles the answers into micro-batches. Each rank has its own seed, so all use the first one's."""
        group, own = self._parallel_state.cp_group, torch.get_rng_state()
        torch.set_rng_state(of_every_rank(own, group)[0])
        self._own_random_state = own if group.rank() else None

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, *args: Any, **kwargs: Any
    ) -> Any:
        """TRL takes old and reference log-probs while each rank still has only its own answers."""
        stock = self._stock()._get_per_token_logps_and_entropies
        if not self._is_generating:
            return stock(model, input_ids, attention_mask, logits_to_keep, *args, **kwargs)
        own = {
            "prompt_ids": input_ids[:, :-logits_to_keep],
            "prompt_mask": attention_mask[:, :-logits_to_keep],
            "completion_ids": input_ids[:, -logits_to_keep:],
            "completion_mask": attention_mask[:, -logits_to_keep:],
        }
        rows = self._pooled(own | {name: value for name, value in kwargs.items() if isinstance(value, Tensor)})
        width = rows["completion_ids"].shape[1]
        tokens = torch.cat([rows.pop("prompt_ids"), rows.pop("completion_ids")], 1)
        mask = torch.cat([rows.pop("prompt_mask"), rows.pop("completion_mask")], 1)
        log_probs, entropy, aux_loss = stock(model, tokens, mask, width, *args, **kwargs | rows)
        part = self._own_rows(len(tokens)), slice(logits_to_keep)
        return log_probs[part], None if entropy is None else entropy[part], aux_loss

    def _own_rows(self, rows: int) -> slice:
        state = self._parallel_state
        share = rows // state.cp_size
        return slice(state.cp_group.rank() * share, (state.cp_group.rank() + 1) * share)

    def _pooled(self, own: dict[str, Any]) -> dict[str, Any]:
        """The rows of all ranks of the replica, padded as if one process had generated them."""
        state = self._parallel_state
        parts = of_every_rank(_moved(own, torch.device("cpu")), state.cp_group)
        pooled = {}
        for name in dict.fromkeys(name for part in parts for name in part):
            if not all(_can_be_pooled(name, part, parts[0]) for part in parts):
                raise UnsupportedError(
                    f"The generated batch has {name}, which is not laid out by rows and completion tokens, so the "
                    "ranks cannot pool it. Images are not served. Leave out parallelize_trainer."
                )
            filling = self._tokenizer.pad_token_id if name.endswith("_ids") else _PADDED_WITH.get(name, 0)
            pooled[name] = _joined([part[name] for part in parts], filling, name.startswith("prompt_"))
        return _moved(pooled, state.device)


def _can_be_pooled(name: str, batch: dict[str, Any], first_batch: dict[str, Any]) -> bool:
    value, (rows, width) = batch.get(name), batch["completion_ids"].shape
    if not isinstance(value, Tensor):
        return isinstance(value, list) and len(value) == rows
    if value.dim() == 0:  # A count over all ranks.
        return torch.equal(value, first_batch[name])
    return value.shape == (rows,) or value.shape[:2] == (rows, width) or name in ("prompt_ids", "prompt_mask")


def _joined(values: list[Any], filling: int, pads_left: bool) -> Any:
    if isinstance(values[0], list):
        return [row for rows in values for row in rows]
    if values[0].dim() == 0:
        return values[0]
    largest = [max(sizes) for sizes in zip(*(value.shape for value in values), strict=True)]
    joined = values[0].new_full((len(values), *largest), filling)
    for value, place in zip(values, joined, strict=True):
        corner = tuple(slice(-size, None) if pads_left else slice(size) for size in value.shape)
        place[corner] = value
    return joined.flatten(0, 1)


def _moved(batch: dict[str, Any], device: torch.device) -> dict[str, Any]:
    return {name: value.to(device) if isinstance(value, Tensor) else value for name, value in batch.items()}
