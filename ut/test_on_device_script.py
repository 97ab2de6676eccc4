"""scripts/on-device.py goes on past a step that fails or hangs, and keeps what each one printed."""

import json
import runpy

from ut.test_manual import ROOT


def test_every_step_runs_and_is_reported(tmp_path):
    script = runpy.run_path(str(ROOT / "scripts/on-device.py"))
    programs = {
        "fails": "raise SystemExit('the cause')",
        "hangs": "import time; time.sleep(600)",
        "reports": "import json; print('noise', json.dumps({'report': 'x', 'device': 'GPU'}, indent=1), 'noise')",
    }
    steps = [script["Step"](name, ["-c", code], 0.2 if name == "hangs" else 60) for name, code in programs.items()]
    assert script["run_all"](steps, tmp_path / "report") is False
    fails, hangs, reports = json.loads((tmp_path / "report").read_text())["steps"]
    assert (fails["status"], fails["errors"], hangs["status"]) == (1, "the cause\n", None)
    assert (reports["status"], reports["report"]["device"]) == (0, "GPU")
    assert script["run_all"](steps[2:], tmp_path / "report") is True
