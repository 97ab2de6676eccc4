"""Sparse attention's part of `doctor`, `verify` and `bench`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mm_fsdp_ops.core.registry import EMULATED, TORCH
from mm_fsdp_ops.core.settings import Settings
from mm_fsdp_ops.distributed.state import ParallelState
from mm_fsdp_ops.ops.attention.kernels.interface import AttentionSpec
from mm_fsdp_ops.ops.race import OURS, Race
from mm_fsdp_ops.ops.sparse_attention import entry, formula
from mm_fsdp_ops.ops.sparse_attention.batch import SparseBatch
from mm_fsdp_ops.ops.sparse_attention.kernels.interface import Picking
from mm_fsdp_ops.ops.sparse_attention.schedule import far_kernel
from mm_fsdp_ops.ops.tokenwise.suite import Draw, both_passes, converted, is_raced, race_of
from mm_fsdp_ops.ops.verification import DTYPES, TOLERANCE, Check, Feature, assert_close, group_of
from mm_fsdp_ops.ops.workloads import Workload
from mm_fsdp_ops.sequence.shard import Shard

LENGTHS = 3, 230, 1, 9
"""The long one has queries for the dense kernel, for the mask and for the gather."""
RACED_TOKENS, RACED_PICKS = 2048, 128


class Form(NamedTuple):
    """One kind of sparse layer, in small."""

    heads: int = 8
    kv_heads: int = 1
    width: int = 16
    picks: int = 4
    rank: int = 0
    """Of latent keys, which have `width` rotary channels beside those."""
    size: int = 1
    """The tokens in an entry. Above 1, queries also see a window."""
    index_width: int = 8

    def draw(self, draw: Draw, tokens: int) -> list[Tensor]:
        if self.rank:
            return [draw(tokens, self.heads, 2 * self.width), draw(tokens, 1, self.rank + self.width)]
        keys = [draw(tokens, self.kv_heads, self.width) for _ in range(2 if self.size == 1 else 1)]
        return [draw(tokens, self.heads, self.width), *keys]


FORMS = {
    "picked keys": Form(heads=16, kv_heads=2),
    "latent keys": Form(rank=16),
    "a window and pooled entries": Form(size=3, picks=1),
}
ASCEND_FORM, ASCEND_LENGTHS = Form(heads=2, width=64, picks=1024, rank=512, index_width=128), (5, 1040)
WINDOW = 5


def features(backend: str, device: torch.device) -> Iterator[Feature]:
    layers = {
        "picked keys, as in Qwen4": (AttentionSpec(device, torch.bfloat16, 16, 2, 256, 256, 2**15), Picking(2051)),
        "latent keys, as in GLM-5": (
            AttentionSpec(device, torch.bfloat16, 64, 1, 576, 512, 2**15),
            Picking(2048, 1, True),
        ),
    }
    for name, (spec, picking) in layers.items():
        kernel, reason = far_kernel(backend, spec, picking)
        is_best = reason is None or device.type == "cpu" or backend == TORCH
        yield Feature(name, is_best, kernel.backend, kernel.name, None if is_best else f"It is slower: {reason}.")


def checks(backend: str, device: torch.device, states: Sequence[ParallelState]) -> Iterator[Check]:
    for dtype in DTYPES[device.type]:
        group = f"sparse attention, {str(dtype).removeprefix('torch.')}"
        for name, form in FORMS.items():
            yield Check(group, name, partial(check_layer, form, LENGTHS, Draw(dtype, device), backend, None))
    if device.type == "npu" or backend == EMULATED:
        run = partial(check_layer, ASCEND_FORM, ASCEND_LENGTHS, Draw(torch.bfloat16, device), backend, None)
        yield Check("sparse attention, bfloat16", "Ascend's own operators", run)
    for state in states:
        for name, form in FORMS.items():
            run = partial(check_layer, form, LENGTHS, Draw(DTYPES[device.type][0], device), backend, state)
            yield Check(group_of(state), f"sparse attention, {name}", run, state)


def check_layer(form: Form, lengths: Sequence[int], draw: Draw, backend: str, state: ParallelState | None) -> float:
    """The worst error on this rank's tokens: in the scores of its picks, in the result or in a gradient."""
    batch = SparseBatch(Shard.of_row(lengths, state), draw.device, Settings(backend))
    own, tolerance = torch.from_numpy(batch.shard.held[batch.shard.rank]), TOLERANCE[draw.dtype]
    picks, errors = _check_picks(form, lengths, draw, batch, own)

    inputs, sinks = form.draw(draw, sum(lengths)), draw(form.heads).detach()
    matrix = draw(form.rank or 1, form.heads, 2 * form.width, scale=(form.rank or 1) ** -0.5).detach()
    d_out = draw(sum(lengths), form.heads, form.width).detach()

    def exact(*tensors: Tensor) -> Tensor:
        documents = zip(*(tensor.split(list(lengths)) for tensor in (picks, *tensors)), strict=True)
        return torch.cat([_formula(form, matrix, sinks, *document) for document in documents])

    expected = both_passes(exact, converted(inputs, "cpu", torch.float64), d_out)
    own_picks, own_d_out, *local = (_rows(tensor, own, draw.device) for tensor in (picks.int(), d_out, *inputs))
    actual = both_passes(partial(_ours, batch, form, matrix, sinks, own_picks), local, own_d_out)
    for name, ours, right in zip(("result", "q", "k", "v"), actual, expected, strict=False):
        errors.append(assert_close(ours, right[own], tolerance, name, floor=right.abs().max().item()))
    return max(errors)


def _rows(tensor: Tensor, own: Tensor, device: torch.device) -> Tensor:
    return tensor.detach().cpu()[own].to(device).requires_grad_(tensor.requires_grad)


def _check_picks(
    form: Form, lengths: Sequence[int], draw: Draw, batch: SparseBatch, own: Tensor
) -> tuple[Tensor, list[float]]:
    """Also returns the right picks. Rounding may swap two close ones, so this compares the scores of the picks."""
    shapes = (4, form.index_width), (form.index_width,), (4,)
    operands = [draw(sum(lengths), *shape).detach() for shape in shapes]
    scores = []
    for q, keys, weights in zip(
        *(x.split(list(lengths)) for x in converted(operands, "cpu", torch.float64)), strict=True
    ):
        of_document = formula.index_scores(q, keys[form.size - 1 :: form.size], weights, form.size)
        scores.append(torch.nn.functional.pad(of_document, (0, max(lengths) - of_document.shape[1]), value=-torch.inf))
    all_scores = torch.cat(scores)
    right = formula.best(all_scores, form.picks)

    q, keys, weights = (_rows(operand, own, draw.device) for operand in operands)
    ours = batch.pick_entries(q, batch.groups(form.size).of(keys)[:, -1], weights, form.picks, form.size)[:, 0].cpu()
    found, wanted = (
        torch.where(formula.shown_by(picks, max(lengths)), all_scores[own], -100).sort().values
        for picks in (ours, right[own])
    )
    return right[:, None], [assert_close(found, wanted, TOLERANCE[draw.dtype] / 10, "the picks' scores")]


def _expanded(form: Form, matrix: Tensor, latents: Tensor) -> tuple[Tensor, Tensor]:
    plain, rotary = latents.split([form.rank, form.width], -1)
    keys, values = torch.einsum("tr,rhd->thd", plain[:, 0], matrix.to(latents)).chunk(2, -1)
    return torch.cat([keys, rotary.expand(-1, form.heads, -1)], -1), values


def _formula(
    form: Form, matrix: Tensor, sinks: Tensor, picks: Tensor, q: Tensor, k: Tensor, v: Tensor | None = None
) -> Tensor:
    shown = formula.shown_by(picks, len(q) // form.size)
    if form.rank:
        k, v = _expanded(form, matrix, k)
    elif v is None:
        entries = k[: len(k) // form.size * form.size].unflatten(0, (len(k) // form.size, form.size)).mean(1)
        k = v = torch.cat([k, entries])
        shown = torch.cat([formula.visible(len(q), 1, q.device).triu(1 - WINDOW)[:, None], shown], -1)
    return formula.attention(q, k, v, shown, q.shape[2] ** -0.5, sinks)


def _ours(
    batch: SparseBatch,
    form: Form,
    matrix: Tensor,
    sinks: Tensor,
    picks: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor | None = None,
) -> Tensor:
    options = entry.Options(q.shape[2] ** -0.5, sinks)
    if form.rank:
        expansion = entry.Expansion(partial(_expanded, form, matrix), form.rank, form.width, is_linear=True)
        return entry.attend_to_latents(batch, q, k, expansion, picks, False, options)
    if v is None:
        entries = batch.groups(form.size).of(k[:, 0]).mean(1)[:, None]
        return entry.attend_to_entries(batch, q, k, WINDOW, entries, form.size, picks, options)
    return entry.attend_to_picks(batch, q, k, v, picks, options)


def race(workload: Workload, backend: str, states: Sequence[ParallelState]) -> Race | None:
    """Attention to given picks, beside SDPA under the dense mask that stock transformers makes of them."""
    if not is_raced(workload, states):
        return None
    tokens, device = min(sum(workload.lengths), RACED_TOKENS), workload.device
    scores = torch.rand(tokens, tokens, generator=torch.Generator().manual_seed(0))
    hidden = ~formula.visible(tokens, 1, scores.device)
    picks = formula.best(scores.masked_fill(hidden, -torch.inf), RACED_PICKS).int()[:, None].to(device)

    def ours(name: str) -> Callable[..., Tensor]:
        batch = SparseBatch(Shard.of_row([tokens], None), device, Settings(name))
        return lambda q, k, v: entry.attend_to_picks(batch, q, k, v, picks, entry.Options(q.shape[2] ** -0.5))

    def stock(*tensors: Tensor) -> Tensor:
        q, k, v = (tensor.transpose(0, 1)[None] for tensor in tensors)
        mask = formula.shown_by(picks[:, 0], tokens)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)[0].transpose(0, 1)

    form = Form(workload.heads.query, workload.heads.kv, workload.heads.dim)
    contenders = {OURS: ours(backend)} | ({} if device.type == "cpu" else {TORCH: ours(TORCH)})
    return race_of(contenders, stock, form.draw(Draw(workload.dtype, device), tokens))
