"""The tiny batches on which the checker runs a model. Make them with the CPU as the default device."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor, nn

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.patches.transformers.refusals import first_position, length_dependent_ropes
from mm_fsdp_ops.patches.transformers.structure import submodels
from mm_fsdp_ops.sequence.documents import IGNORED
from mm_fsdp_ops.sequence.plan import Piece, Plan

# Documents and pieces are so short that most tokens lie next to a boundary or a cut, where faults show.
DOCUMENTS, LENGTH, PIECE = 12, 9, 3
HIGH = slice(0, DOCUMENTS, 3)
"""The documents that get high positions. In a packed row, they are also the ones next to the padding."""
STRANGERS = 4
ROWS = 4
ROW_FOR_THE_LOSS = 29


class Probes:
    """`ids`, `labels` and the positions are `[documents, tokens]`, and the same on every rank."""

    def __init__(self, model: nn.Module) -> None:
        parts = list(submodels(model))
        vocabulary, named = _vocabulary_size(model), _named_tokens(model)
        ordinary = torch.tensor([token for token in range(min(vocabulary, 4096)) if token not in named] or [0])
        generator = torch.Generator().manual_seed(0)
        self.ids = ordinary[torch.randint(len(ordinary), (DOCUMENTS, LENGTH), generator=generator)]

        classes = vocabulary if not parts or predicts_tokens(parts[0]) else parts[0].config.num_labels
        self._telling_labels = _telling_labels(min(classes, vocabulary), named)
        self.labels = self._telling_labels.view(DOCUMENTS, LENGTH).clone()
        self.labels[-1, :5] = IGNORED  # With even counts, a mean over rows would equal one over tokens.

        self.low = torch.arange(LENGTH).repeat(DOCUMENTS, 1) + max(map(first_position, parts), default=0)
        self.high: Tensor | None = None
        room = _position_limit(parts[0].config.get_text_config()) - int(self.low.max()) - 1 if parts else 0
        if room > 0:
            self.high = self.low.clone()
            self.high[HIGH, PIECE:] += room // 2
            self.high[HIGH, 2 * PIECE :] += room - room // 2

    def for_the_loss(self) -> dict[str, Tensor]:
        """One row, as some heads take no more. `shift_labels` is not the shifted `labels`, to show which is read."""
        ids, labels = self.ids.view(1, -1)[:, :ROW_FOR_THE_LOSS], self._telling_labels[None, :ROW_FOR_THE_LOSS]
        return {"input_ids": ids, "labels": labels.roll(1), "shift_labels": labels.flip(1)}

    def alone(self) -> dict[str, Tensor]:
        """A row for each document. Further rows, which no other batch has, show up whatever spans the whole batch."""
        strangers = self.ids[:1, :1].expand(STRANGERS, LENGTH)
        labels = torch.cat([self.labels, torch.full_like(strangers, IGNORED)])
        return {"input_ids": torch.cat([self.ids, strangers]), "labels": labels}

    def high_alone(self) -> dict[str, Tensor]:
        assert self.high is not None
        return {"input_ids": self.ids[HIGH], "labels": self.labels[HIGH], "position_ids": self.high[HIGH]}

    def together(self, positions: Tensor, padded: bool = False, offsets: bool = False) -> dict[str, Tensor]:
        """Packed, three documents to a row."""
        front, back = (3, 1) if padded else (0, 0)

        def laid_out(values: Tensor, padding: int) -> Tensor:
            return nn.functional.pad(values.reshape(ROWS, -1), (front, back), value=padding)

        batch = {
            "input_ids": laid_out(self.ids, int(self.ids[0, 0])),
            "labels": laid_out(self.labels, IGNORED),
            "position_ids": laid_out(positions, int(positions[0, 0])),
        }
        if padded:
            batch["attention_mask"] = laid_out(torch.ones_like(self.ids), 0)
        if offsets:  # Padding then belongs to a document. By positions alone, a layer could do without the mask.
            lengths = torch.full((ROWS, DOCUMENTS // ROWS), LENGTH)
            lengths[:, 0] += front
            lengths[:, -1] += back
            batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = nn.functional.pad(
                lengths.flatten().cumsum(0), (1, 0)
            ).int()
        return batch


def predicts_tokens(model: Any) -> bool:
    return model.can_generate() or model.get_output_embeddings() is not None


def scattered(lengths: list[int], ring_size: int, ulysses_size: int) -> Plan:
    """A plan in which no piece of a document lies next to the one before it."""
    pieces: list[list[Piece]] = [[] for _ in range(ring_size)]
    for start in range(0, max(lengths), PIECE):
        for document, length in enumerate(lengths):
            turn = document * LENGTH // PIECE + start // PIECE
            pieces[turn % ring_size].append(Piece(document, start, min(start + PIECE, length)))
    return Plan(tuple(lengths), tuple(map(tuple, pieces)), ulysses_size)


def _vocabulary_size(model: nn.Module) -> int:
    host = next(submodels(model), None)
    size = getattr(host.config.get_text_config(), "vocab_size", None) if host else None
    table = next((module for module in model.modules() if isinstance(module, nn.Embedding)), None)
    if not size and table is None:
        raise InputError(f"{type(model).__name__} has no vocabulary. check_model needs a model that takes input_ids.")
    head = host.get_output_embeddings() if host else None
    return min(size or table.num_embeddings, getattr(head, "out_features", sys.maxsize))  # type: ignore[union-attr]


def _named_tokens(model: nn.Module) -> list[int]:
    """The tokens that a config names, such as padding and an image's placeholder."""
    named: set[int] = set()
    for part in submodels(model):
        for config in part.config, part.config.get_text_config():
            for name, value in config.to_dict().items():
                if "token" in name:
                    named.update(
                        token for token in (value if isinstance(value, list) else [value]) if type(token) is int
                    )
    return sorted(named)


def _telling_labels(classes: int, named: list[int]) -> Tensor:
    """First those that a loss may weigh in a way of its own: named tokens, and both ends of the vocabulary."""
    count = DOCUMENTS * LENGTH
    from_both_ends = [token % classes for step in range(count) for token in (-1 - step, step)]
    chosen = [token for token in named if 0 <= token < classes] + from_both_ends
    return torch.tensor(chosen[:count])


def _position_limit(config: Any) -> int:
    """Past its limit, a kind of RoPE that is known to depend on the length is refused with each batch."""
    limits = [limit for _, limit in length_dependent_ropes(config)]
    return min([getattr(config, "max_position_embeddings", None) or 0, *limits])
