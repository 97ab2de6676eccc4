"""Images, video and audio under packing, FSDP2 and context parallelism: the part that all families share.

The model's forward runs as if there were no media. Before it, the ranks share out the batch's items, each encodes its
own, and the features go to the ranks that hold their placeholders, there to enter the language model.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from mm_fsdp_ops.core import ranges
from mm_fsdp_ops.core.devices import sent_to
from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.distributed import state as parallel
from mm_fsdp_ops.distributed.agreement import on_every_rank, to_each_rank
from mm_fsdp_ops.patches.transformers.towers import language_model_of, tower_modules
from mm_fsdp_ops.sequence.documents import tokens_of
from mm_fsdp_ops.sequence.media_sharing import Offer, Sharing
from mm_fsdp_ops.sequence.scope import SCOPE, Scope
from mm_fsdp_ops.sequence.selection import among_zeros
from mm_fsdp_ops.sequence.shard import Shard


class Item(NamedTuple):
    """What one rank must encode whole."""

    inputs: Any
    """All that its encoder needs. It may be sent to another replica."""
    tokens: np.ndarray
    """Where its features go, in the flattened batch."""


class Batch(NamedTuple):
    shard: Shard | None = None
    items: Sequence[Item] = ()
    names: Sequence[str] = ()
    """The arguments that the items have taken over."""
    stock_serves: bool = False
    """Whether the model's own forward is right for this batch, so long as every rank has the same `names`."""
    needs_stock: bool = False
    """Whether it has media that could not be made into items."""


class Ranks(NamedTuple):
    """Those that share out the items: all, one replica's, or this rank alone."""

    group: dist.ProcessGroup | None = None
    host_group: dist.ProcessGroup | None = None
    """For `on_every_rank`, where None means all ranks."""

    @property
    def rank(self) -> int:
        return self.group.rank() if self.group else 0

    def agree(self, work: Any) -> list[Any]:
        return on_every_rank(work, self.host_group) if self.group else [work()]

    def send(self, values: list[Any]) -> list[Any]:
        return to_each_rank(values, self.host_group) if self.group else values


class Encoder(Protocol):
    """A family's way to read a batch and to run its towers. There is one for each forward call."""

    def read(self) -> Batch: ...

    def encode(self, inputs: list[Any], ranks: Ranks, readers: list[list[int]], device: torch.device) -> Tensor:
        """`[rows, levels, hidden]` for this rank's items. Level 0 replaces the embedding. Deepstack has more.

        Every rank calls this, even with no item. `readers` has, for each item, the ranks that hold its batch.
        """

    def language_model_arguments(self) -> dict[str, Any]:
        """What else to change when the language model is called."""


@contextmanager
def with_shared_towers(model: Any, scope: Scope, arguments: dict[str, Any], encoder: Encoder) -> Iterator[Any]:
    tokens, language_model = tokens_of(arguments), language_model_of(model)
    if tokens is None or language_model is None or any(each.encodes_media for each in scope.and_outer()):
        yield {}
        return

    ranks, batch, places = _ranks_for(model, scope), Batch(), np.zeros(0, np.int64)

    def read() -> tuple[Offer, Sequence[str], bool, bool]:
        nonlocal batch, places
        batch = encoder.read()
        places, offer = _offer_of(batch)
        return offer, batch.names, batch.stock_serves or not batch.items, batch.needs_stock

    if ranks.host_group is not None and not (scope.boundaries.shard and scope.boundaries.shard.media):
        ranks = Ranks()  # The whole replica knows that there is nothing to share.
    offers, names, stock_serves, needs_stock = zip(*ranks.agree(read), strict=True)
    if all(stock_serves) and all(of_a_rank == names[0] for of_a_rank in names):
        yield {}
        return

    if any(needs_stock):
        raise UnsupportedError(
            f"The ranks have different kinds of media, so {scope.model} must share them out, and finds its "
            "placeholders in input_ids. Pass those, and no inputs_embeds or 4-D mask."
        )

    features = _features(encoder, batch, Sharing(offers), ranks, tokens.device)
    is_placeholder = np.zeros(tokens.shape[:2], bool)
    is_placeholder.flat[places] = True
    index, mask = sent_to(tokens.device, places), sent_to(tokens.device, is_placeholder)
    further = encoder.language_model_arguments()

    @torch.compiler.disable
    def is_running() -> bool:
        return SCOPE.get() is scope

    def enter(language_model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not is_running():  # Another thread is in this model, with a batch of its own.
            return None
        embeds = kwargs["inputs_embeds"]
        main, *deepstack = features.to(embeds.dtype).unbind(1)
        placed = among_zeros(main, index, mask.numel()).view_as(embeds)
        changes = further | {"inputs_embeds": torch.where(mask[..., None], placed, embeds)}
        if deepstack:
            changes.update(visual_pos_masks=mask, deepstack_visual_embeds=deepstack)
        return args, kwargs | changes

    with language_model.register_forward_pre_hook(enter, with_kwargs=True):
        yield dict.fromkeys(name for name in batch.names if name in arguments)


def require_compared_media(shard: Shard, items: Sequence[Item]) -> None:
    """`shard_batch` has no config, so it may have missed a model's placeholders and shared them by their ids alone."""
    if shard.tree is None or not items:
        return
    placeholders = np.searchsorted(shard.real, np.concatenate([item.tokens for item in items])).clip(
        0, len(shard.real) - 1
    )
    if (~shard.compared_media[placeholders] & (shard.copies[shard.sources[placeholders]] > 1)).any():
        raise UnsupportedError(
            "shard_batch could not tell which of this batch's tokens stand for which image. Make the batch with "
            "pack_samples, or leave out share_prefixes."
        )


def _ranks_for(model: Any, scope: Scope) -> Ranks:
    """All ranks, if all are sure to be making this call: they will reduce gradients together, or gather weights."""
    state, shard = parallel.current, scope.boundaries.shard
    if state is None or state.presharded:
        return Ranks()
    replica = Ranks(shard.group, shard.group) if shard and shard.group else Ranks()
    if scope.outermost.in_check:
        return replica
    is_a_step = torch.is_grad_enabled() or scope.outermost.record is not None
    gathered = model.modules() if is_a_step else tower_modules(model)
    if (model.training and torch.is_grad_enabled()) or any(isinstance(module, FSDPModule) for module in gathered):
        return Ranks(state.world_group)
    return replica


def _offer_of(batch: Batch) -> tuple[np.ndarray, Offer]:
    """Also where this rank's placeholders are, in its own flattened input."""
    shard, sizes = batch.shard, np.array([len(item.tokens) for item in batch.items], np.int64)
    state = parallel.current
    is_sharded = shard is not None and shard.state is not None
    # Ranks of one replica may be given batches of their own, if those are not sharded.
    replica = state.dp_rank if state and is_sharded else -1 - (dist.get_rank() if state else 0)
    if shard is None or not batch.items:
        return sizes, Offer.of(replica, sizes, sizes)
    row_of = np.full(shard.shape[0] * shard.shape[1], -1)
    row_of[np.concatenate([item.tokens for item in batch.items])] = np.arange(sizes.sum())
    rows = row_of[shard.kept[shard.held[shard.rank]]]
    return shard.places[rows >= 0], Offer.of(replica, sizes, rows[rows >= 0])


@ranges.in_range(ranges.TOWER)
def _features(encoder: Encoder, batch: Batch, sharing: Sharing, ranks: Ranks, device: torch.device) -> Tensor:
    """The rows for this rank's placeholders."""
    replica = next(replica for replica, members in sharing.ranks_of.items() if ranks.rank in members)
    inputs = {sharing.first_item[replica] + number: item.inputs for number, item in enumerate(batch.items)}
    if suppliers := sharing.suppliers():
        parcels: list[dict[int, Any]] = [{} for members in sharing.ranks_of.values() for _ in members]
        for item, supplier in suppliers.items():
            if supplier == ranks.rank:
                parcels[sharing.encoder[item]][item] = inputs[item]
        for parcel in ranks.send(parcels):
            inputs |= parcel

    own = sharing.items_of(ranks.rank)
    readers = [sharing.ranks_of[sharing.home[item]] for item in own]
    rows = encoder.encode([inputs[item] for item in own], ranks, readers, device)
    return sharing.deliver(rows, ranks.rank, ranks.group, device)


def with_levels(rows: Tensor, levels: int) -> Tensor:
    """Deepstack adds its features, so zeros change nothing."""
    return F.pad(rows, (0, 0, 0, levels - rows.shape[1]))
