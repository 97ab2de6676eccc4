"""The folder that scripts/fetch-vendors.py fills."""

import os
import site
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
