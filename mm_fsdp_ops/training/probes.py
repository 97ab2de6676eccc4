"""The tiny batches with which `check_model` tries a model."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.patches.transformers.own_loss import HUGE
from mm_fsdp_ops.patches.transformers.refusals import first_position, length_dependent_ropes
from mm_fsdp_ops.patches.transformers.structure import submodels
from mm_fsdp_ops.sequence.documents import IGNORED
from mm_fsdp_ops.sequence.plan import Piece, Plan

# Documents and pieces are so short that most tokens lie next to a boundary or a cut, where faults show.
DOCUMENTS, LENGTH, PIECE = 12, 9, 3
HIGH = slice(0, DOCUMENTS, 3)
"""The documents that get high positions. In a packed row, they are also the ones next to the padding."""
STRANGERS = 4
ROWS, PADDING = 4, 4


class Probes:
    """`ids` and the positions are `[documents, tokens]`, and the same on every rank."""

    def __init__(self, model: nn.Module) -> None:
        parts, words = list(submodels(model)), _ordinary_tokens(model)
        generator = torch.Generator().manual_seed(0)
        self.ids = words[torch.randint(len(words), (DOCUMENTS, LENGTH), generator=generator, device="cpu")]
        self.low = torch.arange(LENGTH, device="cpu").repeat(DOCUMENTS, 1) + max(map(first_position, parts), default=0)
        self.high: Tensor | None = None
        if parts and (room := _position_limit(parts[0].config.get_text_config()) - int(self.low.max()) - 1) > 0:
            self.high = self.low.clone()
            self.high[HIGH, PIECE:] += room // 2
            self.high[HIGH, 2 * PIECE :] += room - room // 2

    def alone(self) -> dict[str, Tensor]:
        """A row for each document. Further rows, which no other batch has, show up whatever spans the whole batch."""
        strangers = self.ids[:1, :1].expand(STRANGERS, LENGTH)
        labels = torch.cat([self.ids, torch.full_like(strangers, IGNORED)])
        return {"input_ids": torch.cat([self.ids, strangers]), "labels": labels}

    def lone_targets(self) -> dict[str, Any]:
        """Labels in one piece only, so that some rank has no target, with a divisor that leaves nothing of a sum."""
        labels = torch.full_like(self.ids, IGNORED)
        labels[0, 1] = self.ids[0, 1]
        return {"labels": labels, "num_items_in_batch": HUGE**2}

    def together(self, positions: Tensor, sharded: bool) -> dict[str, Tensor]:
        """Packed, with padding on either side. A shard joins the rows anyway, and has no padding."""
        if sharded:
            return {"input_ids": self.ids, "labels": self.ids, "position_ids": positions}
        real = torch.ones(ROWS, DOCUMENTS // ROWS * LENGTH + PADDING, dtype=torch.bool, device="cpu")
        real[:, : PADDING - 1] = real[:, -1] = False

        def laid_out(x: Tensor) -> Tensor:
            return x.new_full(real.shape, int(x[0, 0])).masked_scatter(real, x)

        ids = laid_out(self.ids)
        labels = ids.masked_fill(~real, IGNORED)
        batch = {"input_ids": ids, "labels": labels, "position_ids": laid_out(positions), "attention_mask": real.long()}
        if positions is self.high:
            return batch
        # By positions alone the padding would be documents of its own, and a layer could do without the mask.
        lengths = torch.full((ROWS, DOCUMENTS // ROWS), LENGTH, device="cpu")
        lengths[:, 0] += PADDING - 1
        lengths[:, -1] += 1
        offsets = nn.functional.pad(lengths.flatten().cumsum(0), (1, 0)).int()
        return batch | {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}


def scattered(lengths: list[int], ring_size: int, ulysses_size: int) -> Plan:
    """A plan in which no piece of a document lies next to the one before it."""
    pieces: list[list[Piece]] = [[] for _ in range(ring_size)]
    for start in range(0, max(lengths), PIECE):
        for document, length in enumerate(lengths):
            turn = document * LENGTH // PIECE + start // PIECE
            pieces[turn % ring_size].append(Piece(document, start, min(start + PIECE, length)))
    return Plan(tuple(lengths), tuple(map(tuple, pieces)), ulysses_size)


def _ordinary_tokens(model: nn.Module) -> Tensor:
    """Leaves out the tokens that a config names, such as padding and an image's placeholder."""
    parts = list(submodels(model))
    configs = [config for part in parts for config in (part.config, part.config.get_text_config())]
    table = next((x for x in model.modules() if isinstance(x, nn.Embedding)), None)
    size = (configs and getattr(configs[1], "vocab_size", None)) or (table.num_embeddings if table else 0)
    if not size:
        raise InputError(f"{type(model).__name__} has no vocabulary. check_model needs a model that takes input_ids.")
    settings = (item for config in configs for item in config.to_dict().items())
    named = {value for name, value in settings if "token" in name and isinstance(value, int)}
    return torch.tensor([x for x in range(min(size, 4096)) if x not in named] or [0], device="cpu")


def _position_limit(config: Any) -> int:
    """Past its limit, a kind of RoPE that is known to depend on the length is refused with each batch."""
    limits = [limit for _, limit in length_dependent_ropes(config)]
    return min([getattr(config, "max_position_embeddings", None) or 0, *limits])
