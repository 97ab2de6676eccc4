"""Usage: scripts/npu-rig.sh COMMAND [ARG...]

Runs the command on the real torch_npu, with no device. The exit status is the command's, or 1 if that succeeded and
the rig found a fault, such as a stream race. Set NPU_RIG_LOG to a path to keep every finding and host sync there.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from ut.rig import build, findings


def environment_for(rig: build.Rig, folder: str) -> dict[str, str]:
    def first_in(variable: str, *folders: Path) -> str:
        return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))

    return {
        "GLOO_SOCKET_IFNAME": "lo",
        **os.environ,
        findings.RUN: folder,
        findings.WORKING_FOLDER: os.getcwd(),
        "PYTHONPATH": first_in("PYTHONPATH", Path(__file__).with_name("startup"), rig.packages),
        "LD_LIBRARY_PATH": first_in("LD_LIBRARY_PATH", rig.cann / "lib64"),
        "ASCEND_HOME_PATH": str(rig.cann),
        "ASCEND_OPP_PATH": str(rig.cann / "opp"),
        # With its queue, torch_npu launches kernels from another thread, some time after their values were computed.
        "TASK_QUEUE_ENABLE": "0",
    }


def run(command: list[str], environment: dict[str, str]) -> int:
    """Returns the status as a shell would."""
    try:
        process = subprocess.Popen(command, env=environment)
    except OSError as error:
        print(f"npu-rig: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal sends it to the command too.
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    status = process.wait()
    return status if status >= 0 else 128 - status


def main(command: list[str]) -> int:
    if not command or command[0].startswith("-"):
        print(__doc__, file=sys.stderr)
        return 0 if command in (["-h"], ["--help"]) else 2
    kept = os.environ.get("NPU_RIG_LOG")
    if kept:
        try:
            open(kept, "a").close()
        except OSError as error:
            print(f"npu-rig: cannot write NPU_RIG_LOG={kept}: {error.strerror}. Name another file.", file=sys.stderr)
            return 2
    rig = build.prepare()
    with tempfile.TemporaryDirectory(prefix="npu-rig-", ignore_cleanup_errors=True) as folder:
        Path(folder, "log").touch()
        status = run(command, environment_for(rig, folder))
        found = findings.read(folder)
        print(findings.summary(found, status), file=sys.stderr)
        if kept:
            shutil.copyfile(Path(folder, "log"), kept)
    return status or int(any(finding.kind in findings.FAULTS for finding in found))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
