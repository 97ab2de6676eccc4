"""Runs a model on the batches of `check_model`, and lays its results out by document."""

from __future__ import annotations

import inspect
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from mm_fsdp_ops.distributed import state as parallel
from mm_fsdp_ops.patches.transformers import trial
from mm_fsdp_ops.patches.transformers.heads import is_classifier
from mm_fsdp_ops.patches.transformers.structure import submodels, without_balancing_loss
from mm_fsdp_ops.sequence.batch import place_batch
from mm_fsdp_ops.sequence.counts import Divisor
from mm_fsdp_ops.sequence.documents import IGNORED
from mm_fsdp_ops.sequence.gather import gather_sequence
from mm_fsdp_ops.sequence.plan import plan_sequence
from mm_fsdp_ops.sequence.shard import SHARD_KEY
from mm_fsdp_ops.training.probes import DOCUMENTS, LENGTH, STRANGERS, scattered
from mm_fsdp_ops.training.rounding import relative_errors

Results = dict[str, Tensor]
LOSS, HIDDEN = "loss", "last hidden state"


class Runner:
    def __init__(self, model: nn.Module, with_loss: bool) -> None:
        if isinstance(model, DistributedDataParallel):  # It would expect a backward pass after each forward pass.
            model = model.module
        self.model, self.host = model, next(submodels(model), None)
        self.name = type(self.host or model).__name__.removeprefix("FSDP")
        self.state = parallel.current if parallel.current and not parallel.current.presharded else None
        self.sharded = self.state is not None and self.state.cp_size > 1
        self.device = next(model.parameters(), torch.empty(0)).device
        if parallel.current and isinstance(model, FSDPModule) and self.device.type != "meta":
            self.device = parallel.current.device
        parameters = inspect.signature(model.forward).parameters
        takes_any = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
        self.takes = lambda name: takes_any or name in parameters
        self._lengths: dict[str, int] = {}
        self.with_loss = with_loss and self.takes("labels") and self.host is not None and self.host.can_generate()

    def alone(self, batch: dict[str, Tensor]) -> Results:
        """The results are `[documents, tokens, values]`. Scores and the loss count as one token."""
        keywords: dict[str, Any] = {name: x.to(self.device) for name, x in batch.items()}
        if self.with_loss and "labels" in keywords:  # Some heads do not shift their labels.
            keywords["shift_labels"] = nn.functional.pad(keywords["labels"][:, 1:], (0, 1), value=IGNORED)
            keywords["num_items_in_batch"] = DOCUMENTS * (LENGTH - 1)
        if self.host is not None and is_classifier(self.host):  # The stock head wants a padding token for several rows.
            keywords["num_items_in_batch"] = Divisor(1)
        with parallel.using(None), trial.running():
            results = self._results(keywords, len(batch["input_ids"]))
        return {name: x[:DOCUMENTS].clone() for name, x in results.items()}

    def together(self, batch: dict[str, Any]) -> tuple[Results, dict[str, Any]]:
        """The results on this rank's part of the batch, and that part."""
        if not self.with_loss:
            batch.pop("labels", None)
        planner = plan_sequence if self.state and self.state.ring_engine == "mindspeed" else scattered
        with parallel.using(self.state):
            local = place_batch(batch, planner, check=False)
            local = {name: x.to(self.device) if isinstance(x, Tensor) else x for name, x in local.items()}
            return self._results(local, DOCUMENTS), local

    def errors_of(self, actual: Tensor, wanted: Tensor, local: dict[str, Any]) -> Tensor:
        """`[documents, tokens]`, the same on every rank."""
        shard = local.get(SHARD_KEY)
        if len(wanted) == 1 and dist.is_initialized():
            dist.all_reduce(actual := actual / dist.get_world_size(), group=self.state and self.state.world_group)
        if wanted.shape[1] != LENGTH:
            return relative_errors(actual, wanted, wanted)
        if shard is None:
            return relative_errors(actual[local["attention_mask"].bool()].view(wanted.shape), wanted, wanted)
        mine = torch.from_numpy(shard.held[shard.rank] if shard.count else shard.kept[:1]).to(self.device)
        return gather_sequence(relative_errors(actual, wanted.flatten(0, 1)[None, mine], wanted), local)

    def is_statistic(self, name: str) -> bool:
        """Whether an output that had a value for each row of the first batch has kept that length in the last one."""
        return self._lengths.get(name) == DOCUMENTS + STRANGERS

    def _results(self, keywords: dict[str, Any], documents: int) -> Results:
        if not self.with_loss:
            keywords = {name: x for name, x in keywords.items() if name != "labels"}
        shape, outputs, results = keywords["input_ids"].shape, self._outputs(keywords), {}
        self._lengths = {name: len(x) for name, x in outputs.items() if x.dim()}
        for name, x in outputs.items():
            if not x.dim() and name in (LOSS, "output 0") and "labels" in keywords:
                results[LOSS] = x.view(1, 1, 1)
            elif x.shape[:2] == shape and (x.dim() > 2 or len(x) != documents or shape[1] > 1):
                results[name] = x.reshape(*shape, -1)
            elif x.dim() > 2 and (len(x), x.shape[-1]) == shape:  # Channels come first.
                results[name] = x.movedim(-1, 1).reshape(*shape, -1)
            elif x.dim() and len(x) == documents and name != "pooler_output":
                results[name] = x.reshape(documents, 1, -1)
        return results

    def _outputs(self, keywords: dict[str, Any]) -> Results:
        keywords = {"use_cache": False} | keywords | (without_balancing_loss(self.host) if self.host else {})
        found: dict[str, Any] = {}

        def keep_first(*call: Any) -> None:  # The patch's own trials come later.
            found.setdefault(HIDDEN, call[-1][0])

        with ExitStack() as stack:
            if self.host is not None:  # A fused loss returns nothing else for each token.
                stack.callback(self.host.base_model.register_forward_hook(keep_first).remove)
            output = self.model(**{name: x for name, x in keywords.items() if self.takes(name)})
        items = output if isinstance(output, (tuple, list)) else [output]
        found |= output if isinstance(output, dict) else {f"output {index}": x for index, x in enumerate(items)}
        return {
            name: x.detach().float() for name, x in found.items() if isinstance(x, Tensor) and x.is_floating_point()
        }
