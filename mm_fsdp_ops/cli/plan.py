"""`mm-fsdp-ops plan`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import click

from mm_fsdp_ops.cli import output
from mm_fsdp_ops.cli.output import POSITIVE
from mm_fsdp_ops.core.errors import InputError

RATE = click.FloatRange(1e-6, 1e9)
HEADERS = ("U x R", "work", "tokens", "keys sent", "ring MB", "Ulysses MB", "ms", "of ideal")
LEGEND = """\
work, tokens: the busiest rank over the mean. keys sent: as a share of a classic ring's.
MB and ms: one layer, forward and backward, in bf16. Work and bytes are counted; ms is an estimate that assumes
{tflops:g} TFLOP/s, {ring_gbs:g} GB/s round the ring and {ulysses_gbs:g} GB/s for Ulysses inside a node."""


@click.command()
@click.argument("lengths", nargs=-1)
@click.option(
    "--file", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="Read the lengths from here."
)
@click.option("--mix", type=click.Choice(["short", "mixed", "long"]), help="Or draw log-normal lengths.")
@click.option("--tokens", type=click.IntRange(1, 2**26), default=131072, help="In the row, for --mix.")
@click.option("--ranks", type=click.IntRange(1, 4096), required=True, help="Ranks that share the row: U x R.")
@click.option("--heads", type=click.IntRange(1, 4096), default=32, help="Query heads.")
@click.option("--kv-heads", type=POSITIVE, default=8)
@click.option("--head-dim", type=POSITIVE, default=128)
@click.option("--bidirectional", is_flag=True, help="Plan for attention that is not causal.")
@click.option("--node-size", type=POSITIVE, default=8, help="Ranks in a node. Wider Ulysses runs at the ring's rate.")
@click.option("--tflops", type=RATE, default=150.0, help="A rank's attention speed.")
@click.option("--ring-gbs", type=RATE, default=25.0, help="A rank's bandwidth between nodes.")
@click.option("--ulysses-gbs", type=RATE, default=100.0, help="A rank's bandwidth inside a node.")
@output.output_option("plan", (".png",), "Write the picture to NAME.png.")
@output.json_option
def plan(lengths: tuple[str, ...], file: Path | None, mix: str | None, as_json: bool, **options: Any) -> None:
    """Show placement, balance and traffic for each U x R, and recommend one.

    LENGTHS are the documents' token counts, separated by spaces or commas.
    """
    if sum(map(bool, (lengths, file, mix))) != 1:
        raise InputError("Give the document lengths in one way: as arguments, with --file or with --mix.")
    given = [] if mix else _parse(_read(file) if file else " ".join(lengths), str(file or "LENGTHS"))
    from mm_fsdp_ops.bench import cost, plots
    from mm_fsdp_ops.ops import workloads

    sizes = workloads.sample_lengths(*workloads.MIXES[mix], options["tokens"], seed=0) if mix else given
    heads = workloads.Heads(options["heads"], options["kv_heads"], options["head_dim"])
    machine = cost.Machine(*(options[name] for name in cost.Machine._fields))
    plans = cost.plans(sizes, options["ranks"], not options["bidirectional"])
    costs = [cost.cost_of(plan, heads, machine) for plan in plans]
    best = min(costs, key=lambda x: x.seconds)
    if as_json:
        fields = {
            "lengths": sizes,
            "heads": str(heads),
            "assumed": machine._asdict(),
            "splits": [x._asdict() for x in costs],
        }
        advice = {"ulysses_size": best.ulysses, "ring_size": best.ring}
        output.say(output.as_text(output.report_of("plan", **fields, recommended=advice)))
    else:
        output.say(f"{len(sizes)} documents, {sum(sizes)} tokens, the longest {max(sizes)}; {heads} heads\n")
        output.say(f"{output.table(map(_cells, costs), HEADERS, HEADERS[1:])}\n\n{LEGEND.format(**options)}\n")
        output.say(f"Recommended: init_parallel_state(ulysses_size={best.ulysses}, ring_size={best.ring})")
    if output.is_first_rank():
        with output.writing(options["output"]):
            plots.plot_plans(plans, costs, options["output"][0])


def _cells(x: Any) -> list[str]:
    balance = f"{x.work_balance:.3f}", f"{x.token_balance:.3f}", f"{x.keys_share:.1%}" if x.ring > 1 else "-"
    traffic = f"{x.ring_bytes / 1e6:.1f}", f"{x.ulysses_bytes / 1e6:.1f}"
    return [f"{x.ulysses} x {x.ring}", *balance, *traffic, f"{x.seconds * 1e3:.3f}", f"{x.of_ideal:.0%}"]


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path} ({error}). Pass a UTF-8 file of token counts.") from error


def _parse(text: str, where: str) -> list[int]:
    """Whitespace, commas and semicolons separate, so a column, a row and a JSON list all read the same."""
    lengths: list[int] = []
    lines = [line for line in text.splitlines() if line.strip()]
    for number, line in enumerate(text.splitlines(), 1):
        place = f"{where}, line {number}" if len(lines) > 1 else where
        words = re.findall(r'[^\s,;\[\]"]+', line)
        # 4,096 is not 4 and 96: a leading zero gives it away, and so does a column with commas in some of its rows.
        if re.search(r"\d[, ]0\d", line) or (len(lines) > 1 and re.fullmatch(r'\s*"?\d{1,3}([, ]\d{3})+"?\s*', line)):
            raise InputError(f"{place}: {line.strip()[:40]!r} may have a thousands separator. Write 4096, not 4,096.")
        if wrong := [word for word in words if not re.fullmatch(r"[0-9]{1,10}", word)]:
            raise InputError(
                f"{place}: {wrong[0][:40]!r} is not a token count. Give whole numbers only, with no header."
            )
        lengths += map(int, words)
    if not any(lengths):
        raise InputError(f"{where} has no tokens. Give at least one positive length.")
    return lengths
