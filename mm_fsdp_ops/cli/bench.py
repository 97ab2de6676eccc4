"""`mm-fsdp-ops bench`."""

from functools import partial
from typing import Any

import click

from mm_fsdp_ops.cli import output
from mm_fsdp_ops.cli.output import RATE, SIZE

WORKLOADS = ("one", "equal", "short", "mixed", "long")
COLUMNS = {
    "ranks": ("ranks", "{}"),
    "milliseconds": ("ms", "{:.2f}"),
    "over_ours": ("x ours", "{:.2f}"),
    "of_ideal": ("of ideal", "{:.0%}"),
    "balance": ("busiest / mean", "{:.3f}"),
    "waiting": ("waiting", "{:.0%}"),
    "megabytes": ("MB sent", "{:.2f}"),
    "error": ("error", "{:.0e}"),
}


@click.command()
@output.backend_option
@click.option(
    "--workload", "workloads", type=click.Choice(WORKLOADS), multiple=True, help="Repeatable.  [default: all]"
)
@click.option("--tokens", type=click.IntRange(1, 2**22), help="In the row.  [default: 4096 on a CPU, else 32768]")
@click.option("--heads", type=SIZE, help="Query heads.  [default: 4 on a CPU, else 32]")
@click.option("--kv-heads", type=SIZE, help="[default: 2 on a CPU, else 8]")
@click.option("--head-dim", type=SIZE, help="[default: 64 on a CPU, else 128]")
@click.option(
    "--dtype", type=click.Choice(["float32", "bfloat16", "float16"]), help="[default: float32 on a CPU, else bfloat16]"
)
@click.option("--repeats", type=click.IntRange(1, 10000), default=5, help="Timed rounds.")
@click.option(
    "--replay",
    type=click.IntRange(2, 512),
    multiple=True,
    metavar="RANKS",
    help="Replay a ring of this size on one device. Repeatable.",
)
@click.option("--ring-gbs", type=RATE, default=25.0, help="The bandwidth between ranks that a replay assumes.")
@output.output_option("bench", (".json", ".png"), "Write NAME.json and NAME.png.")
@output.json_option
@output.within_memory("Pass fewer --tokens or --heads, or a smaller --head-dim.")
def bench(as_json: bool, **options: Any) -> int:
    """Check, then time, each operator forward and backward beside its peers.

    Alone it compares kernels. Under torchrun it compares context-parallel schemes.
    """
    from mm_fsdp_ops.bench import plots, suite

    paths, workloads = options.pop("output"), options.pop("workloads") or WORKLOADS
    report = output.report_of("bench", **suite.run(workloads=workloads, **options))
    text = output.as_text(report)
    output.say(text if as_json else f"{report['title']}\n\n{results_table(report['results'])}")
    output.write(
        paths, lambda path: path.write_text(text), partial(plots.plot_times, report["results"], report["title"])
    )
    return int(any(row["status"] == "wrong" for row in report["results"]))


def results_table(results: list[dict[str, Any]]) -> str:
    rows = [dict(row) for row in results]
    for row in rows:
        row |= {"milliseconds": row["seconds"] * 1e3} if "seconds" in row else {}
        row |= {"megabytes": row["bytes_sent"] / 1e6} if "bytes_sent" in row else {}
    shown = {key: column for key, column in COLUMNS.items() if any(key in row for row in rows)}
    cells = (
        [
            row["operator"],
            row["workload"],
            row["contender"],
            *(form.format(row[key]) if key in row else "" for key, (_, form) in shown.items()),
            {"ok": "", "wrong": "WRONG, so not timed"}.get(row["status"], f"skipped: {row.get('note')}"),
        ]
        for row in rows
    )
    numbers = [header for header, _ in shown.values()]
    return output.table(cells, ["operator", "workload", "contender", *numbers, ""], numbers)
