"""The tiny batches on which the checker runs a model. Make them with the CPU as the default device."""

from typing import Any

import torch
from torch import Tensor, nn

from mm_fsdp_ops.core.errors import InputError
from mm_fsdp_ops.patches.transformers.refusals import first_position, length_dependent_ropes
from mm_fsdp_ops.patches.transformers.structure import predicts_tokens, submodels
from mm_fsdp_ops.sequence.documents import IGNORED
from mm_fsdp_ops.sequence.plan import Piece, Plan

# Documents and pieces are so short that most tokens lie next to a boundary or a cut, where faults show.
DOCUMENTS, LENGTH, PIECE = 12, 9, 3
HIGH = slice(0, DOCUMENTS, 3)
"""The documents that get high positions. In a packed row, they are also the ones next to the padding."""
STRANGERS, ROWS, ROW_FOR_THE_LOSS = 4, 4, 29
VARIATION = "variation"
"""The key of a 0 or 1 for each token. The runner makes any further inputs from it, such as weights or masks."""


class Probes:
    """The same on every rank. Each tensor is `[documents, tokens]`."""

    def __init__(self, model: nn.Module, common_prefixes: bool = False) -> None:
        parts = list(submodels(model))
        tokens, generator = _ordinary_tokens(model), torch.Generator().manual_seed(0)
        ids = tokens[torch.randint(len(tokens), (DOCUMENTS, LENGTH), generator=generator)]
        if common_prefixes:
            ids[:, : LENGTH // 2] = ids[:2, : LENGTH // 2].repeat(DOCUMENTS // 2, 1)
        labels = ids.clone() if not parts or predicts_tokens(parts[0]) else ids % parts[0].config.num_labels
        labels[-1, :5] = IGNORED  # With even counts, a mean over rows would equal one over tokens.
        variation = (torch.arange(DOCUMENTS)[:, None] % 2).repeat(1, LENGTH)  # It may serve as a document's number.
        self._documents = {"input_ids": ids, "labels": labels, VARIATION: variation}

        self.low = torch.arange(LENGTH).repeat(DOCUMENTS, 1) + max(map(first_position, parts), default=0)
        self.high = self.low.clone()
        room = _position_limit(parts[0].config.get_text_config()) - int(self.low.max()) - 1 if parts else 0
        if room > 0:
            self.high[HIGH, PIECE:] += room // 2
            self.high[HIGH, 2 * PIECE :] += room - room // 2

    def for_the_loss(self) -> dict[str, Tensor]:
        """One row, as some heads take no more. `shift_labels` is not the shifted `labels`, to show which is read."""
        batch = {name: values.view(1, -1)[:, :ROW_FOR_THE_LOSS] for name, values in self._documents.items()}
        return batch | {"shift_labels": batch["labels"].flip(1)}

    def alone(self) -> dict[str, Tensor]:
        """A row for each document. Further rows, which no other batch has, show up whatever spans the whole batch."""
        strangers = {"input_ids": int(self._documents["input_ids"][0, 0]), "labels": IGNORED, VARIATION: 1}
        return {
            name: nn.functional.pad(values, (0, 0, 0, STRANGERS), value=strangers[name])
            for name, values in self._documents.items()
        }

    def high_alone(self) -> dict[str, Tensor]:
        return {name: values[HIGH] for name, values in (self._documents | {"position_ids": self.high}).items()}

    def together(self, positions: Tensor, *, padded: bool = False, offsets: bool = False) -> dict[str, Tensor]:
        """Packed, three documents to a row."""
        front, back = (3, 1) if padded else (0, 0)
        documents = self._documents | {"position_ids": positions}
        if padded:
            documents["attention_mask"] = torch.ones_like(positions)
        batch = {}
        for name, values in documents.items():
            padding = {"labels": IGNORED, "attention_mask": 0}.get(name, int(values[0, 0]))
            batch[name] = nn.functional.pad(values.reshape(ROWS, -1), (front, back), value=padding)
        if offsets:  # Padding then belongs to a document. By positions alone, a layer could do without the mask.
            lengths = torch.full((ROWS, DOCUMENTS // ROWS), LENGTH)
            lengths[:, 0] += front
            lengths[:, -1] += back
            ends = lengths.flatten().cumsum(0)
            batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = nn.functional.pad(ends, (1, 0)).int()
        return batch


def scattered(lengths: list[int], ring_size: int, ulysses_size: int) -> Plan:
    """A plan in which no piece of a document lies next to the one before it."""
    pieces: list[list[Piece]] = [[] for _ in range(ring_size)]
    for start in range(0, max(lengths), PIECE):
        for document, length in enumerate(lengths):
            turn = document * LENGTH // PIECE + start // PIECE
            pieces[turn % ring_size].append(Piece(document, start, min(start + PIECE, length)))
    return Plan(tuple(lengths), tuple(map(tuple, pieces)), ulysses_size)


def _ordinary_tokens(model: nn.Module) -> Tensor:
    """Leaves out those that a config names, such as padding, and the vocabulary's end, which a head may cut off."""
    configs = [config for part in submodels(model) for config in (part.config.get_text_config(), part.config)]
    table = next((module for module in model.modules() if isinstance(module, nn.Embedding)), None)
    size = (configs and getattr(configs[0], "vocab_size", None)) or (table.num_embeddings if table else 0)
    if not size:
        raise InputError(f"{type(model).__name__} has no vocabulary. check_model needs a model that takes input_ids.")
    settings = [item for config in configs for item in config.to_dict().items()]
    named = {value for name, value in settings if "token" in name and isinstance(value, int)}
    return torch.tensor([token for token in range(min(size // 2, 4096)) if token not in named] or [0])


def _position_limit(config: Any) -> int:
    """Past its limit, a kind of RoPE that is known to depend on the length is refused with each batch."""
    limits = [limit for _, limit in length_dependent_ropes(config)]
    return min([getattr(config, "max_position_embeddings", None) or 0, *limits])
