import math
import re
import subprocess
import sys

import pytest

from ut.commands import EXAMPLES


@pytest.mark.slow
def test_a_ring_learns_what_one_process_does(small_model):
    def losses(ranks):
        launcher = sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"
        flags = f"--model={small_model}", f"--ring={ranks}", "--steps=4", "--lr=1e-3"
        done = subprocess.run([*launcher, EXAMPLES / "dpo.py", *flags], capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stderr
        return list(map(float, re.findall(r"loss (\S+)", done.stdout)))

    alone = losses(1)
    assert alone[0] == pytest.approx(math.log(2), abs=1e-6), "the policy starts as the reference"
    assert abs(alone[-1] - alone[0]) > 1e-3
    assert losses(2) == pytest.approx(alone, abs=1e-5)
