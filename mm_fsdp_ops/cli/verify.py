"""`mm-fsdp-ops verify`."""

from pathlib import Path
from typing import Any

import click

from mm_fsdp_ops.cli import output

SHOWN_FAILURES = 20


@click.command()
@output.backend_option
@click.option("--model", metavar="NAME", help="Also compare this model with eager, and run check_model on it.")
@output.output_option("verify", (".json",), "Write the report to NAME.json.")
@output.json_option
def verify(backend: str, model: str | None, as_json: bool, **options: list[Path]) -> int:
    """Check every route and feature, forward and backward, against a float64 oracle.

    On an NPU it first tries each assumption about the vendor's operators. Last it takes a tiny MoE through
    a whole job, with its files beside the report. Under torchrun it adds the collectives and every U x R.
    """
    from mm_fsdp_ops.checks.verify import run

    report = output.report_of("verify", **run(backend, model, options["output"][0].parent))
    output.say(output.as_text(report) if as_json else _text(report))
    output.write(options["output"], lambda path: path.write_text(output.as_text(report)))
    return int(not report["passed"])


def _text(report: dict[str, Any]) -> str:
    from mm_fsdp_ops.checks.whole_job import NO_CHECKPOINT

    checks, rows = report["checks"], []
    for group in dict.fromkeys(check["group"] for check in checks):
        mine = [check for check in checks if check["group"] == group]
        errors = [check["error"] for check in mine if check["error"] is not None]
        routes = sorted({route for check in mine for route in check["routes"]})
        passed = f"{sum(check['passed'] for check in mine)}/{len(mine)}"
        rows.append([group, passed, f"{max(errors):.0e}" if errors else "", ", ".join(routes)])
    failures = [check for check in checks if not check["passed"]]
    lines = [f"{report['device']}; backend={report['backend']!r}; ranks: {report['ranks']}", ""]
    lines += [output.table(rows, ["checks", "passed", "worst error", "routes"], ["passed", "worst error"]), ""]
    for check in failures[:SHOWN_FAILURES]:
        lines.append(" ".join(f"FAILED {check['group']}: {check['name']}: {check['problem']}".split())[:240])
    if any(check["name"].endswith(NO_CHECKPOINT) for check in checks):
        lines.append("No checkpoint was tried, since the ranks see different folders. Put --output in a shared one.")
    failed = (
        f"{len(failures)} of {len(checks)} checks FAILED. Do not train with this set-up; attach the report to a bug."
    )
    return "\n".join([*lines, failed if failures else f"All {len(checks)} checks passed."])
