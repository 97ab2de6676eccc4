"""Deals data into steps. A step's rows depend on its number alone, so a run resumes on any mesh."""

import functools
import zlib
from collections.abc import Callable, Set
from typing import Any, NamedTuple

import chat
import corpus
import torch

import mm_fsdp_ops as mm

HELD_OUT_STEPS = 4


class Steps(NamedTuple):
    batch: Callable[[int, range], dict[str, Any]]
    """From a step's number and some of its rows."""
    held_out: Callable[[int, range], dict[str, Any]] | None
    """The same, for data that the run never reaches."""
    highest_token: int
    checksum: int
    stop_tokens: Set[int] = frozenset()
    """Those that end the answers of chat data."""


def of_text(texts: list[str], tokenizer: Any, options: Any) -> Steps:
    """Documents run on from row to row, and every token is a target."""
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    documents = [ids + end for ids in tokenizer(texts, verbose=False)["input_ids"]]

    def batch(rows: torch.Tensor, step: int, own: range) -> dict[str, Any]:
        return corpus.batch_of(rows[(step * options.rows + torch.tensor(own)) % len(rows)])

    rows, held_out = corpus.pack(documents, options.tokens, options.seed), None
    if unseen := corpus.unseen(documents, options.steps * options.rows * options.tokens, options.seed):
        held_out = functools.partial(batch, corpus.pack(unseen, options.tokens, options.seed))
    return Steps(functools.partial(batch, rows), held_out, int(rows[:, 0].max()), zlib.crc32(rows.numpy()))


def of_chat(conversations: list[chat.Conversation], tokenizer: Any, config: Any, options: Any) -> Steps:
    """A row is a pack of whole conversations."""
    origins, samples = zip(*((x, y) for x in conversations for y in chat.samples_of(x, tokenizer)), strict=True)
    lengths = [len(sample["input_ids"]) for sample in samples]
    if (longest := max(lengths)) > options.tokens:
        where = origins[lengths.index(longest)].where
        raise mm.InputError(f"{where}: the conversation has {longest} tokens. Shorten it, or pass --tokens {longest}.")
    if len(samples) < options.rows:
        raise mm.InputError(f"There are {len(samples)} conversations for {options.rows} --rows. Pass fewer rows.")

    def batch(packs_at: Callable[[int], tuple[list[int], ...]], step: int, own: range) -> dict[str, Any]:
        chosen = (samples[index] for row in own for index in packs_at(step)[row])
        labelled = [{"input_ids": x["input_ids"], "labels": _labels(x)} for x in chosen]
        return mm.pack_samples(labelled or [{"input_ids": [0]}], config)

    packs_at, held_out = _packs(list(range(len(samples))), lengths, options), None
    reached = range(min(options.steps, len(samples)))
    seen = {origins[index].key() for step in reached for pack in packs_at(step) for index in pack}
    if len(unseen := [index for index, x in enumerate(origins) if x.key() not in seen]) >= options.rows:
        held_out = functools.partial(batch, _packs(unseen, lengths, options))
    checksum = functools.reduce(lambda crc, x: zlib.crc32(repr((x["input_ids"], _labels(x))).encode(), crc), samples, 0)
    highest_token = max(max(sample["input_ids"]) for sample in samples)
    stop_tokens = chat.stop_tokens(samples, tokenizer)
    return Steps(functools.partial(batch, packs_at), held_out, highest_token, checksum, stop_tokens)


def _labels(sample: dict[str, list[int]]) -> list[int]:
    return [token if said else -100 for token, said in zip(sample["input_ids"], sample["assistant_masks"], strict=True)]


def _packs(indices: list[int], lengths: list[int], options: Any) -> Callable[[int], tuple[list[int], ...]]:
    """The sampler deals to rows and not to replicas, so that the mesh has no say in it."""
    sizes, rows = [lengths[index] for index in indices], options.rows
    samplers = [
        mm.PackingSampler(sizes, options.tokens, dp_rank=x, dp_size=rows, seed=options.seed) for x in range(rows)
    ]

    @functools.lru_cache(1)
    def epoch(number: int) -> list[tuple[list[int], ...]]:
        for sampler in samplers:
            sampler.set_epoch(number)
        return list(zip(*([[indices[x] for x in pack] for pack in sampler] for sampler in samplers), strict=True))

    return lambda step: epoch(step // len(samplers[0]))[step % len(samplers[0])]
