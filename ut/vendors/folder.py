"""The folder that scripts/fetch-vendors.py fills."""

import os
import site
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(os.environ["VENDOR_CODE"]).resolve() if "VENDOR_CODE" in os.environ else None
MARKS = [
    pytest.mark.slow,
    pytest.mark.skipif(FOLDER is None, reason="set VENDOR_CODE to a folder that scripts/fetch-vendors.py has filled"),
]
"""Once the variable is set, whatever the folder lacks is a failure, and never a skip."""


def put_first(path):
    """Import from there, ahead of any installed copy. Only for a fresh rank, which ends with its test."""
    assert path.is_dir(), f"{path} is missing. Run scripts/fetch-vendors.py again."
    sys.path.insert(0, str(path))
    site.addsitedir(str(path))


def interpret_triton_in(module, *arguments):
    """Run a module as a program. Triton chooses its interpreter when it is imported, so that takes a new process."""
    paths = os.pathsep.join(map(str, [FOLDER / "packages", Path(__file__).parents[2]]))
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": paths}
    subprocess.run([sys.executable, "-m", module, *arguments], env=environment, timeout=270, check=True)
