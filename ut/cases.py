"""One description of an attention call, from which both our arguments and the oracle's are built."""

import itertools
import random
from dataclasses import dataclass

import torch

import mm_fsdp_ops as mm
from ut import oracle

TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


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
    def keys(self):
        return self.k_len or self.q_len

    def padding_mask(self):
        return self.padding and torch.tensor([[int(bit) for bit in row] for row in self.padding])

    def tensors(self, dtype):
        """Float64 leaves that `dtype` holds exactly, q, k and v as `[B, N, S, D]`, and the output's gradient."""
        generator = torch.Generator().manual_seed(0)
        (heads, kv_heads), (head_dim, value_dim) = self.heads, self.dims
        shapes = {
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

    def seen(self):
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
            padding=self.padding_mask(),
        )

    def leaves(self, dtype, device="cpu", held_by=None):
        tensors = {name: x.to(device, dtype) for name, x in self.tensors(held_by or dtype).items()}
        constants = {"dout"} | ({"mask"} if self.mask == "graded" else set())
        return {name: x.requires_grad_(name not in constants) for name, x in tensors.items()}

    def expected(self, dtype=torch.float32, only=None, kept=1.0):
        """`only` marks the queries that count, and `kept` has dropout's factors."""
        x = self.leaves(torch.float64, held_by=dtype)
        bias = x.get("bias", 0) + x.get("mask", 0)
        options = {"scale": self.scale, "softcap": self.softcap, "sinks": x.get("sinks"), "bias": bias}
        out = oracle.attention(x["q"], x["k"], x["v"], self.seen(), kept=kept, **options)
        return results(out if only is None else out * only[:, :, None, None], x)

    def keywords(self, x):
        device = x["q"].device
        keywords = {"is_causal": self.causal, "sliding_window": self.window, "scaling": self.scale}
        keywords |= {"softcap": self.softcap, "s_aux": x.get("sinks"), "position_bias": x.get("bias")}
        keywords["attention_mask"] = self.padding and self.padding_mask().to(device)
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

    def actual(self, dtype=torch.float32, device="cpu", attend=None, **extra):
        x = self.leaves(dtype, device)
        q, k, v = (x[name] if self.layout in ("1NTD", "BNSD") else x[name].transpose(1, 2) for name in "qkv")
        attend = attend or mm.flash_attention_forward
        out, weights = attend(None, q, k, v, input_layout=self.layout, **self.keywords(x) | extra)
        assert weights is None
        assert out.dtype == dtype
        return results(out.transpose(1, 2) if self.layout == "BNSD" else out, x)

    def check(self, dtype=torch.float32, device="cpu", **extra):
        compare(self.actual(dtype, device, **extra), self.expected(dtype), TOLERANCE[dtype], self)


def positions_of(lengths):
    return torch.cat([torch.arange(length) for length in lengths])


def results(out, x):
    leaves = {name: leaf for name, leaf in x.items() if leaf.requires_grad}
    grads = torch.autograd.grad(out, list(leaves.values()), x["dout"])
    return {"out": out, **dict(zip(leaves, grads, strict=True))}


def compare(actual, expected, tolerance, what=""):
    """A result that is zero in exact arithmetic is held to the scale of the inputs, which is 1."""
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        oracle.assert_close(actual[name], value, tolerance, f"{name} of {what}", floor=1.0)


def random_lengths(rng, total, most):
    cuts = sorted(rng.randint(0, total) for _ in range(rng.randint(0, most - 1)))
    return tuple(stop - start for start, stop in itertools.pairwise([0, *cuts, total]))


def random_case(seed):
    rng = random.Random(seed)
    batch, q_len = rng.randint(1, 3), rng.choice([1, 2, 5, 16, 37, 90])
    k_len = rng.choice([q_len, q_len, rng.randint(1, 60)])
    lengths = k_lengths = padding = None
    if rng.random() < 0.5:
        rows = [random_lengths(rng, q_len, 4) for _ in range(batch)]
        lengths = sum(rows, ())
        if k_len != q_len:
            cuts = [[0, *sorted(rng.randint(0, k_len) for _ in row[1:]), k_len] for row in rows]
            k_lengths = tuple(stop - start for row in cuts for start, stop in itertools.pairwise(row))
    if rng.random() < 0.5:
        edges = [[rng.randint(0, k_len) for _ in range(rng.choice([1, 2, 5, 60]))] for _ in range(batch)]
        padding = tuple("".join(str(sum(edge <= key for edge in row) % 2) for key in range(k_len)) for row in edges)
    kv_heads = rng.randint(1, 3)
    return Case(
        batch=batch,
        q_len=q_len,
        k_len=k_len,
        heads=(kv_heads * rng.randint(1, 3), kv_heads),
        dims=rng.choice([(8, 8), (8, 8), (12, 5), (4, 16)]),
        causal=rng.random() < 0.6,
        window=rng.choice([None, None, rng.randint(1, 20), (rng.randint(-1, 9), rng.randint(-1, 9))]),
        lengths=lengths,
        k_lengths=k_lengths,
        by=rng.choice(["offsets", "list"] + ["positions"] * (k_len == q_len and not padding)),
        padding=padding,
        softcap=rng.choice([None] * 5 + [1.5]),
        sinks=rng.random() < 0.3,
        bias=rng.random() < 0.1,
        layout=rng.choice(["1NTD", "1TND"] + ["BSND", "BNSD"] * (lengths is None)),
    )


CASES = {
    "causal": Case(batch=2),
    "bidirectional": Case(batch=2, causal=False),
    "one key head": Case(heads=(4, 1)),
    "no grouping": Case(heads=(3, 3), scale=0.7),
    "one token": Case(q_len=1),
    "packed by offsets": Case(lengths=(3, 5, 4)),
    "packed by a list": Case(lengths=(3, 5, 4), by="list", causal=False),
    "packed by positions": Case(lengths=(3, 5, 4), by="positions"),
    "packed rows": Case(batch=2, lengths=(3, 9, 12), by="positions"),
    "equal lengths": Case(q_len=8, lengths=(4, 4), by="positions"),
    "empty documents": Case(lengths=(0, 3, 0, 9, 0)),
    "packed beside ones": Case(q_len=5, lengths=(3, 2), by="positions", padding=("11111",)),
    "packed and padded": Case(q_len=7, lengths=(3, 4), padding=("1111100",)),
    "long documents": Case(q_len=700, lengths=(300, 1, 2, 397)),
    "left padding": Case(batch=2, q_len=6, padding=("001111", "111111")),
    "right padding": Case(batch=2, q_len=6, padding=("111100", "100000")),
    "padded bidirectional": Case(batch=2, q_len=6, padding=("111100", "011111"), causal=False),
    "a row of padding": Case(batch=2, q_len=4, padding=("0000", "1110")),
    "only padding": Case(q_len=4, padding=("0000",)),
    "a hole under a window": Case(q_len=9, padding=("111001111",), window=4),
    "many holes": Case(q_len=40, padding=("10" * 20,)),
    "cross": Case(batch=2, q_len=5, k_len=9, causal=False),
    "cross, equal lengths, padded": Case(batch=2, q_len=4, causal=False, padding=("1100", "1111")),
    "cross, packed": Case(q_len=7, k_len=9, lengths=(3, 2, 2), k_lengths=(5, 0, 4), causal=False),
    "cached keys": Case(q_len=3, k_len=10),
    "decoding": Case(batch=2, q_len=1, k_len=6, padding=("001111", "111111"), window=3),
    "more queries than keys": Case(q_len=9, k_len=4),
    "window": Case(batch=2, window=3),
    "window of one": Case(window=1),
    "window, bidirectional": Case(window=3, causal=False),
    "window, uneven": Case(window=(1, 4), causal=False),
    "window, packed": Case(lengths=(2, 7, 3), window=3),
    "window, right padding": Case(batch=2, q_len=8, padding=("11110000", "11111110"), window=3),
    "window, long": Case(q_len=500, window=70),
    "softcap": Case(softcap=1.0, lengths=(5, 7)),
    "sinks": Case(batch=2, sinks=True),
    "sinks, packed window": Case(sinks=True, lengths=(5, 7), window=2),
    "sinks, padded": Case(batch=2, q_len=4, sinks=True, padding=("0011", "1110")),
    "narrow values": Case(dims=(24, 16), lengths=(5, 7)),
    "wide values": Case(dims=(8, 16)),
    "odd heads": Case(dims=(5, 5)),
    "vision heads": Case(q_len=10, dims=(72, 72), lengths=(4, 6), causal=False),
    "boolean mask": Case(batch=2, mask="bool", window=2),
    "additive mask": Case(batch=2, mask="additive", lengths=(3, 9, 12), by="positions"),
    "graded mask": Case(mask="graded", sinks=True),
    "learned mask": Case(mask="learned", bias=True),
    "bias": Case(batch=2, bias=True, causal=False, scale=1.0),
    "bias, padded and packed": Case(batch=2, q_len=5, bias=True, lengths=(2, 3, 5), padding=("11111", "01110")),
    **{layout: Case(batch=2, layout=layout) for layout in ("1TND", "BSND", "BNSD")},
    "1TND, packed": Case(layout="1TND", lengths=(5, 7)),
    "BSND, padded": Case(batch=2, q_len=4, layout="BSND", padding=("0111", "1100")),
    "BNSD, padded": Case(batch=2, q_len=4, layout="BNSD", padding=("0111", "1100")),
}
