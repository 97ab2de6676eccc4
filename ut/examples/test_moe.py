import re

import pytest

from ut import moe
from ut.commands import run


@pytest.mark.slow
@moe.needs_registry
def test_it_follows_one_eager_process(tmp_path):
    outcome = run("moe.py", "--steps", 10, folder=tmp_path, ranks=4)
    assert outcome.status == 0
    assert float(re.search(r"in 10 steps: (\S+)", outcome.out)[1]) < 1e-5
