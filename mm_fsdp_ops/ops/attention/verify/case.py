"""One description of an attention call, from which both our arguments and the oracle's are built."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mm_fsdp_ops.ops.attention.entry import flash_attention_forward
from mm_fsdp_ops.ops.attention.verify import oracle
from mm_fsdp_ops.ops.verification import TOLERANCE, assert_close, require
from mm_fsdp_ops.sequence.batch import shard_batch
from mm_fsdp_ops.sequence.gather import gather_sequence

Tensors = dict[str, Tensor]
Device = torch.device | str


@dataclass(frozen=True)
class Case:
    batch: int = 1
    q_len: int = 12
    k_len: int | None = None
    heads: tuple[int, int] = (4, 2)
    dims: tuple[int, int] = (8, 8)
    causal: bool = True
    window: int | tuple[int, int] | None = None
    lengths: tuple[int, ...] | None = None
    k_lengths: tuple[int, ...] | None = None
    by: str = "offsets"
    """How boundaries are passed: offsets, list or positions."""
    padding: tuple[str, ...] | None = None
    """One string of 0 and 1 for each row."""
    mask: str | None = None
    """A random 4-D mask: bool, additive, graded or learned."""
    scale: float | None = None
    softcap: float | None = None
    sinks: bool = False
    bias: bool = False
    layout: str = "1NTD"
    identity: bool = False
    """With the identity as values, the output is the weight matrix, which shows what dropout kept."""

    @property
    def keys(self) -> int:
        return self.k_len or self.q_len

    def real_tokens(self) -> Tensor:
        """`[B, keys]`, 0 on padding."""
        return torch.tensor([[int(bit) for bit in row] for row in self.padding or ["1" * self.keys] * self.batch])

    def tensors(self, dtype: torch.dtype) -> Tensors:
        """Float64 leaves that `dtype` holds exactly, q, k and v as `[B, N, S, D]`, and the output's gradient."""
        generator = torch.Generator().manual_seed(0)
        (heads, kv_heads), (head_dim, value_dim) = self.heads, self.dims
        shapes: dict[str, Any] = {
            "q": (self.batch, heads, self.q_len, head_dim),
            "k": (self.batch, kv_heads, self.keys, head_dim),
            "v": (self.batch, kv_heads, self.keys, value_dim),
            "sinks": self.sinks and (heads,),
            "bias": self.bias and (1, heads, self.q_len, self.keys),
            "mask": self.mask in ("graded", "learned") and (self.batch, 1, self.q_len, self.keys),
            "dout": (self.batch, self.q_len, heads, value_dim),
        }
        drawn = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items() if shape}
        if self.identity:
            drawn["v"] = torch.eye(self.keys).expand(shapes["v"])
        return {name: x.to(dtype).double() for name, x in drawn.items()}

    def seen(self) -> Tensor:
        if self.mask:
            seen = torch.rand(self.batch, 1, self.q_len, self.keys, generator=torch.Generator().manual_seed(1)) < 0.6
            seen[:, :, self.q_len // 2] = False
            return seen
        window = (self.window - 1,) * 2 if isinstance(self.window, int) else self.window
        return oracle.visibility(
            self.batch,
            self.q_len,
            self.keys,
            causal=self.causal,
            window=window,
            lengths=self.lengths,
            k_lengths=self.k_lengths,
            padding=self.real_tokens(),
        )

    def leaves(self, dtype: torch.dtype, device: Device = "cpu", held_by: torch.dtype | None = None) -> Tensors:
        tensors = {name: x.to(device, dtype) for name, x in self.tensors(held_by or dtype).items()}
        constants = {"dout"} | ({"mask"} if self.mask == "graded" else set())
        return {name: x.requires_grad_(name not in constants) for name, x in tensors.items()}

    def expected(
        self, dtype: torch.dtype = torch.float32, only: Tensor | None = None, kept: Tensor | float = 1.0
    ) -> Tensors:
        """`only` marks the queries that count, and `kept` has dropout's factors."""
        x = self.leaves(torch.float64, held_by=dtype)
        bias = x.get("bias", 0) + x.get("mask", 0)
        options: dict[str, Any] = {"scale": self.scale, "softcap": self.softcap, "sinks": x.get("sinks"), "bias": bias}
        out = oracle.attention(x["q"], x["k"], x["v"], self.seen(), kept=kept, **options)
        return results(out if only is None else out * only[:, :, None, None], x)

    def keywords(self, x: Tensors) -> dict[str, Any]:
        device = x["q"].device
        keywords: dict[str, Any] = {"is_causal": self.causal, "sliding_window": self.window, "scaling": self.scale}
        keywords |= {"softcap": self.softcap, "s_aux": x.get("sinks"), "position_bias": x.get("bias")}
        keywords["attention_mask"] = self.real_tokens().to(device) if self.padding else None
        if self.mask:
            seen, dtype = self.seen().to(device), x["q"].dtype
            additive = x.get("mask", torch.zeros(seen.shape, dtype=dtype, device=device))
            additive = additive.masked_fill(~seen, torch.finfo(dtype).min)
            keywords["attention_mask"] = seen if self.mask == "bool" else additive
        if self.lengths and self.by == "positions":
            keywords["position_ids"] = positions_of(self.lengths).view(self.batch, -1).to(device)
        elif self.lengths:
            for name, lengths in ("cu_seq_lens_q", self.lengths), ("cu_seq_lens_k", self.k_lengths or self.lengths):
                offsets = [0, *itertools.accumulate(lengths)]
                keywords[name] = offsets if self.by == "list" else torch.tensor(offsets, dtype=torch.int32).to(device)
        return keywords

    def actual(
        self,
        dtype: torch.dtype = torch.float32,
        device: Device = "cpu",
        attend: Callable[..., Any] | None = None,
        **extra: Any,
    ) -> Tensors:
        x = self.leaves(dtype, device)
        q, k, v = (x[name] if self.layout in ("1NTD", "BNSD") else x[name].transpose(1, 2) for name in "qkv")
        attend = attend or flash_attention_forward
        out, weights = attend(None, q, k, v, input_layout=self.layout, **self.keywords(x) | extra)
        require(weights is None and out.dtype == dtype, f"the result is not ({dtype} output, None)")
        return results(out.transpose(1, 2) if self.layout == "BNSD" else out, x)

    def sharded(self, dtype: torch.dtype = torch.float32, device: Device = "cpu", **extra: Any) -> Tensors:
        """Through `shard_batch`: the gathered output, with padded queries zeroed, and the ranks' mean gradients."""
        x = self.leaves(dtype, device)
        keywords = self.keywords(x)
        batch = {name: keywords.pop(name, None) for name in ("attention_mask", "cu_seq_lens_q", "cu_seq_lens_k")}
        batch |= {name: x[name].transpose(1, 2) for name in "qkv"}
        local = shard_batch(batch | {"input_ids": torch.zeros(self.batch, self.q_len, dtype=torch.long)})
        q, k, v = (local.pop(name).transpose(1, 2 if self.layout in ("1NTD", "BNSD") else 1) for name in "qkv")
        keywords |= local | extra | {"input_layout": self.layout, "output_layout": "BSND"}
        found = results(gather_sequence(flash_attention_forward(None, q, k, v, None, **keywords)[0], local), x)
        for name in [name for name in found if name != "out"]:
            found[name] = found[name].float().contiguous() / dist.get_world_size()
            dist.all_reduce(found[name])
        return found

    def check(self, dtype: torch.dtype = torch.float32, device: Device = "cpu", **extra: Any) -> float:
        return compare(self.actual(dtype, device, **extra), self.expected(dtype), TOLERANCE[dtype])

    def check_sharded(self, dtype: torch.dtype = torch.float32, device: Device = "cpu", **extra: Any) -> float:
        return compare(self.sharded(dtype, device, **extra), self.expected(dtype, self.real_tokens()), TOLERANCE[dtype])

    def check_dropout(self, dtype: torch.dtype = torch.float32, device: Device = "cpu") -> float:
        """A quarter of the weights go, and the gradients are those of the rest. Needs `identity`."""
        actual = self.actual(dtype, device, dropout=0.25)
        kept = (actual["out"] != 0).cpu().transpose(1, 2)
        share = kept[self.seen().expand_as(kept)].double().mean()
        require(abs(share - 0.75) < 0.04, f"dropout of 0.25 kept {share:.2f} of the weights")
        return compare(actual, self.expected(dtype, kept=kept.double() / 0.75), TOLERANCE[dtype])


def positions_of(lengths: Iterable[int]) -> Tensor:
    return torch.cat([torch.arange(length) for length in lengths])


def results(out: Tensor, x: Tensors) -> Tensors:
    leaves = {name: leaf for name, leaf in x.items() if leaf.requires_grad}
    grads = torch.autograd.grad(out, list(leaves.values()), x["dout"])
    return {"out": out, **dict(zip(leaves, grads, strict=True))}


def compare(actual: Tensors, expected: Tensors, tolerance: float, what: object = "") -> float:
    """A result that is zero in exact arithmetic is held to the scale of the inputs, which is 1."""
    require(actual.keys() == expected.keys(), f"got {list(actual)}, expected {list(expected)}")
    return max(assert_close(actual[x], expected[x], tolerance, f"{what} {x}".strip(), 1.0) for x in expected)
