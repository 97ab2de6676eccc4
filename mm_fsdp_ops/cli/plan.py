"""`mm-fsdp-ops plan`."""

from pathlib import Path
from typing import Any

import click

from mm_fsdp_ops.cli import output
from mm_fsdp_ops.cli.lengths import parse_lengths, read_lengths
from mm_fsdp_ops.cli.output import DELAY, SIZE
from mm_fsdp_ops.core.errors import InputError

HEADERS = ("U x R", "work", "tokens", "keys sent", "ring MB", "Ulysses MB", "ms", "beside", "waits", "of ideal")
LEGEND = """\
work, tokens: the busiest rank over the mean. keys sent: as a share of a classic ring's.
MB and ms: one layer, forward and backward, in bf16. beside: copies, merges and launches, as a share of that time.
Work and bytes are counted. Times replay the schedule, and assume {tflops:g} TFLOP/s, {memory_gbs:g} GB/s to memory,
{ulysses_gbs:g} GB/s inside a node and {ring_gbs:g} GB/s between nodes, {launch_us:g} us for a launch
and {latency_us:g} us for a transfer."""
RECURRENT_HEADERS = ("U x R", "state MB", "recurrent ms", "of ideal", "together ms")
RECURRENT_LEGEND = """\
state MB, recurrent ms: one recurrent layer, forward and backward. together: {recurrent} of those and one of attention.
"""
SPARSE_HEADERS = ("U x R", "fetched MB", "sparse ms", "of ideal")
SPARSE_LEGEND = """\
fetched MB, sparse ms: one layer that picks {picks} keys, forward and backward. The table above is for a dense layer.
"""
TOO_WIDE = "*: too many messages to replay, so one rank with even steps stands for the ring."


@click.command()
@click.argument("lengths", nargs=-1)
@click.option(
    "--file", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="Read the lengths from here."
)
@click.option("--mix", type=click.Choice(["short", "mixed", "long"]), help="Or draw log-normal lengths.")
@click.option("--tokens", type=click.IntRange(1, 2**26), default=131072, help="In the row, for --mix.")
@click.option("--ranks", type=SIZE, required=True, help="Ranks that share the row: U x R.")
@click.option("--heads", type=SIZE, default=32, help="Query heads.")
@click.option("--kv-heads", type=SIZE, default=8)
@click.option("--head-dim", type=SIZE, default=128)
@click.option("--bidirectional", is_flag=True, help="Plan for attention that is not causal.")
@click.option("--recurrent", type=click.IntRange(0, 512), default=0, help="Recurrent layers for each attention layer.")
@click.option(
    "--state", type=(SIZE, SIZE, SIZE), default=(32, 128, 128), metavar="H K V", help="Of a --recurrent layer."
)
@click.option("--picks", type=SIZE, help="Make the attention sparse: an indexer picks so many keys.")
@output.machine_options
@click.option("--launch-us", type=DELAY, default=5.0, help="A device's least time for an operation.")
@click.option("--latency-us", type=DELAY, default=40.0, help="The least time of a transfer.")
@click.option("--max-fetched-keys", type=click.IntRange(2), help="As for init_parallel_state.")
@output.output_option("plan", (".png",), "Write the picture to NAME.png.")
@output.json_option
@output.within_memory("Give fewer documents, or fewer --ranks.")
def plan(lengths: tuple[str, ...], file: Path | None, mix: str | None, as_json: bool, **options: Any) -> None:
    """Show placement, traffic and waits for each U x R, and recommend one.

    LENGTHS are the documents' token counts, separated by spaces or commas: at most 2^20 documents and 2^30 tokens.
    """
    if sum(map(bool, (lengths, file, mix))) != 1:
        raise InputError("Give the document lengths in one way: as arguments, with --file or with --mix.")
    given = [] if mix else read_lengths(file) if file else parse_lengths("\t".join(lengths), "LENGTHS")
    from mm_fsdp_ops.bench import cost, plots, recurrent_cost, sparse_cost
    from mm_fsdp_ops.ops import workloads

    sizes = workloads.sample_lengths(*workloads.MIXES[mix], options["tokens"], seed=0) if mix else given
    heads = workloads.Heads(options["heads"], options["kv_heads"], options["head_dim"])
    machine = cost.Machine(*(options[name] for name in cost.Machine._fields))
    state, windows = (
        recurrent_cost.State(*options["state"]),
        [options["picks"] and -options["picks"]] + [0] * options["recurrent"],
    )
    costs, sketches, recurrent, sparse = [], [], [], []
    for split in cost.plans(sizes, options["ranks"], not options["bidirectional"], windows):
        estimate, timelines = cost.cost_of(split, heads, machine, options["max_fetched_keys"])
        costs.append(estimate)
        sketches.append(plots.Sketch.of(split, timelines))
        if options["recurrent"]:
            recurrent.append(recurrent_cost.recurrent_cost(split, state, machine))
        if options["picks"]:
            sparse.append(sparse_cost.sparse_cost(split, sparse_cost.Sparse.like(options["picks"], heads), machine))
    classic = {} if options["bidirectional"] else cost.classic_shares(sizes, options["ranks"], heads, machine)
    totals = [attention.seconds for attention in sparse or costs]
    for index, layer in enumerate(recurrent):
        totals[index] += options["recurrent"] * layer.seconds
    best = costs[totals.index(min(totals))]
    if as_json:
        fields = {
            "lengths": sizes,
            "heads": str(heads),
            "assumed": machine._asdict(),
            "splits": [x._asdict() for x in costs],
            "classic": classic,
        }
        if recurrent:
            fields["recurrent"] = [layer._asdict() for layer in recurrent]
        if sparse:
            fields["sparse"] = [layer._asdict() for layer in sparse]
        advice = {"ulysses_size": best.ulysses, "ring_size": best.ring}
        output.say(output.as_text(output.report_of("plan", **fields, recommended=advice)))
    else:
        output.say(f"{len(sizes)} documents, {sum(sizes)} tokens, the longest {max(sizes)}; {heads} heads\n")
        output.say(output.table(map(_cells, costs), HEADERS, HEADERS[1:]) + "\n")
        if sparse:
            output.say(output.table(map(_sparse_cells, costs, sparse), SPARSE_HEADERS, SPARSE_HEADERS[1:]) + "\n")
            output.say(SPARSE_LEGEND.format(**options))
        if recurrent:
            cells = map(_recurrent_cells, costs, recurrent, totals)
            output.say(output.table(cells, RECURRENT_HEADERS, RECURRENT_HEADERS[1:]) + "\n")
            output.say(RECURRENT_LEGEND.format(**options))
        if classic and options["ranks"] > 1:
            rows = [[name, f"{share:.0%}"] for name, share in classic.items()]
            output.say(output.table(rows, ["classic scheme", "of ideal"], ["of ideal"]) + "\n")
        output.say(LEGEND.format(**options) + ("\n" if all(x.replayed for x in costs) else f"\n{TOO_WIDE}\n"))
        budget = f", max_fetched_keys={options['max_fetched_keys']}" if options["max_fetched_keys"] else ""
        output.say(f"Recommended: init_parallel_state(ulysses_size={best.ulysses}, ring_size={best.ring}{budget})")
    output.write(options["output"], lambda path: plots.plot_plans(sketches, costs, path))


def _sparse_cells(attention: Any, layer: Any) -> list[str]:
    figures = f"{layer.fetched_bytes / 1e6:.1f}", f"{layer.seconds * 1e3:.3f}", f"{layer.of_ideal:.0%}"
    return [f"{attention.ulysses} x {attention.ring}", *figures]


def _recurrent_cells(attention: Any, layer: Any, total_seconds: float) -> list[str]:
    times = f"{layer.seconds * 1e3:.3f}", f"{layer.of_ideal:.0%}", f"{total_seconds * 1e3:.3f}"
    return [f"{attention.ulysses} x {attention.ring}", f"{layer.state_bytes / 1e6:.1f}", *times]


def _cells(x: Any) -> list[str]:
    balance = f"{x.work_balance:.3f}", f"{x.token_balance:.3f}", f"{x.keys_share:.1%}" if x.ring > 1 else "-"
    traffic = f"{x.ring_bytes / 1e6:.1f}", f"{x.ulysses_bytes / 1e6:.1f}"
    shares = (f"{share:.0%}" for share in (x.beside_seconds / x.seconds, x.waiting_seconds / x.seconds, x.of_ideal))
    return [f"{x.ulysses} x {x.ring}" + "*" * (not x.replayed), *balance, *traffic, f"{x.seconds * 1e3:.3f}", *shares]
