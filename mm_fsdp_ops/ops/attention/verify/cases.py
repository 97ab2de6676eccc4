"""The cases that `verify` and the tests run."""

from mm_fsdp_ops.ops.attention.verify.case import Case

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

DROPOUT = {
    "dropout": Case(q_len=16, heads=(32, 32), dims=(16, 16), identity=True),
    "dropout, packed": Case(q_len=16, heads=(32, 32), dims=(16, 16), lengths=(6, 10), identity=True),
}

# Kernels tile, and Ascend's compressed mask ends at 2048, so small cases do not show everything.
LARGE = {
    "2100 tokens": Case(q_len=2100, heads=(1, 1), dims=(128, 128)),
    "2100 tokens, packed window": Case(q_len=2100, heads=(2, 1), dims=(64, 64), lengths=(1300, 7, 793), window=600),
    "1150 documents": Case(q_len=1380, heads=(2, 1), lengths=(1, 1, 2, 1, 1) * 230, sinks=True),
}

SHARDED = {
    "7 tokens": Case(q_len=7),
    "bidirectional": Case(q_len=7, causal=False),
    "3 tokens": Case(q_len=3),
    "one token, sinks": Case(q_len=1, sinks=True),
    "window": Case(q_len=8, window=3),
    "short documents": Case(q_len=8, lengths=(1, 2, 5)),
    "packed, sinks": Case(q_len=8, lengths=(3, 5), sinks=True),
    "packed, softcap": Case(q_len=8, lengths=(3, 5), softcap=1.0, layout="1TND"),
    "padded rows": Case(batch=3, q_len=5, padding=("11111", "00111", "11000"), window=2),
    "a hole": Case(batch=2, q_len=6, padding=("110011", "000000")),
    "BNSD, narrow values": Case(q_len=16, layout="BNSD", dims=(12, 8)),
    "long documents": Case(q_len=700, dims=(64, 64), lengths=(90, 601, 9)),
    "long window": Case(q_len=700, dims=(64, 64), window=200),
    **{f"{n}:{kv} heads": Case(q_len=11, heads=(n, kv)) for n, kv in [(9, 3), (12, 3), (6, 2), (6, 3), (1, 1), (2, 1)]},
}

IN_ROUNDS = {
    "in rounds, 16:8 heads": Case(q_len=700, heads=(16, 8), dims=(64, 64), lengths=(90, 601, 9)),
    "in rounds, 8:1 heads, sinks": Case(q_len=700, heads=(8, 1), dims=(64, 64), sinks=True),
}
