"""`mm-fsdp-ops doctor`. This process never imports torch."""

import json
import os
import re
import subprocess
import sys
from typing import Any

import click

from mm_fsdp_ops.checks import ascend_versions, hccl
from mm_fsdp_ops.checks.environment import versions
from mm_fsdp_ops.cli import output

PROBE_SECONDS = 300


@click.command()
@output.backend_option
@output.json_option
def doctor(backend: str, as_json: bool) -> int:
    """Show versions, devices, and what each backend and feature would do here."""
    installed, problems, ascend = versions(), [], None
    if "torch_npu" in installed:
        cann = ascend_versions.installed_cann()
        matching, note = ascend_versions.judge(installed.get("torch"), installed["torch_npu"], cann)
        ascend = {"cann": cann, "matching": matching, "note": note, "hccl": hccl.settings()}
        problems += [note] * (matching is False) + hccl.problems()
    found, failure = _probe(backend, dict(os.environ))
    if failure:
        found, remedy = _find_remedy(backend)
        problems.append(f"torch does not load: {failure} {remedy}")
    needed = {backend, "npu"} if ascend and backend == "auto" else {backend}
    problems += [x["note"] for x in found.get("backends", ()) if x["name"] in needed and not x["available"]]
    problems += filter(None, (found.get("patch"), found.get("collectives")))
    report = output.report_of(
        "doctor", requested=backend, versions=installed, ascend=ascend, **found, problems=problems
    )
    output.say(output.as_text(report) if as_json else _text(report))
    return int(bool(problems))


def _find_remedy(backend: str) -> tuple[dict[str, Any], str]:
    """Probe without each likely cause in turn. Returns the report of the probe that works, if any, and the remedy."""
    # torch's error for a malformed setting seldom names the variable.
    settings = {name: value for name, value in os.environ.items() if name.startswith(("TORCH_", "PYTORCH_"))}
    others = {name: value for name, value in os.environ.items() if name not in settings}
    found = _probe(backend, others)[0] if settings else {}
    if found:
        culprits = list(settings)
        if len(settings) > 1:
            fail_alone = [name for name in settings if _probe(backend, others | {name: settings[name]})[1]]
            culprits = fail_alone or culprits
        listed = " and ".join(f"{name}={settings[name]}" for name in culprits)
        return found, f"It loads without {listed}. Correct or unset that in the environment."

    found, _ = _probe(backend, others | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
    if found:
        return found, "Source the matching CANN's set_env.sh, or uninstall torch_npu to work without the NPU."
    return found, "Reinstall the package that this names."


def _probe(backend: str, environment: dict[str, str]) -> tuple[dict[str, Any], str | None]:
    command = [sys.executable, "-m", "mm_fsdp_ops.checks.probe", backend]
    try:
        done = subprocess.run(command, env=environment, capture_output=True, errors="replace", timeout=PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return {}, f"it did not answer in {PROBE_SECONDS} seconds."
    if done.returncode == 0:
        return json.loads([line for line in done.stdout.splitlines() if line.startswith('{"device"')][-1]), None
    # The first error of a chain is the cause: torch hides a missing library behind a message of its own.
    causes = re.findall(r"^[\w.]*(?:Error|Exception): .*", done.stderr, re.MULTILINE)
    return {}, f"{causes[0].rstrip('.')}." if causes else f"the process ended with status {done.returncode}."


def _text(report: dict[str, Any]) -> str:
    def marks(row: dict[str, Any], *keys: str) -> list[str]:
        return [{True: "yes", False: "no", None: ""}.get(row[key], row[key]) for key in keys]

    parts = [", ".join(f"{name} {version}" for name, version in report["versions"].items())]
    if "device" in report:
        columns = "name", "requested", "available", "effective", "note"
        backends = output.table((marks(x, *columns) for x in report["backends"]), ["backend", *columns[1:4], ""])
        rows = (marks(x, "operator", "name", "available", "effective", "note") for x in report["features"])
        parts += [
            f"{report['device_count']} x {report['device']}; backend={report['requested']!r}",
            backends,
            output.table(rows, ["operator", "feature, in bf16", "fused", "effective", ""]),
            f"MindSpeed's ring (optional): {report['mindspeed_ring'] or 'available'}",
        ]
    if report.get("allocator"):
        parts.append(f"Allocator setting: {report['allocator']}")
    parts += [report["ascend"]["note"]] if report["ascend"] and report["ascend"]["matching"] is not False else []
    if report["ascend"]:
        rows = ([x["name"], x["value"] or f"unset ({x['default']})", x["note"]] for x in report["ascend"]["hccl"])
        parts.append(output.table(rows, ["HCCL setting", "value", ""]))
    verdict = "\n".join(f"PROBLEM: {problem}" for problem in report["problems"])
    return "\n\n".join([*parts, verdict or "No problem found. `mm-fsdp-ops verify` checks the results."])
