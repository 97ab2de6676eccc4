"""Whether torch, torch_npu and CANN belong together. Nothing here imports them."""

import os
import re
from pathlib import Path

# From COMPATIBILITY.en.md of Ascend/pytorch. A torch_npu's base number is its torch's, and says nothing about its CANN.
RELEASES = {
    "8.3.RC1": "2.7.1 2.8.0",
    "8.5.0": "2.7.1.post2 2.8.0.post2 2.9.0",
    "9.0.0": "2.7.1.post4 2.8.0.post4 2.9.0.post2 2.10.0",
    "9.1.0": "2.7.1.post8 2.9.0.post6 2.10.0.post4 2.11.0 2.12.0",
    "9.1.X": "2.7.1.post10 2.9.0.post8 2.10.0.post6 2.11.0.post2 2.12.0.post2",
    "9.2.0": "2.7.1.post11 2.9.0.post9 2.10.0.post7 2.11.0.post3 2.12.0.post3 2.13.0 2.14.0",
}
CANN_FOR = {package: cann for cann, packages in RELEASES.items() for package in packages.split()}


def installed_cann() -> str | None:
    """From the file that torch_npu's own environment report reads."""
    home = os.environ.get("ASCEND_HOME_PATH")
    for pattern in ("ascend_*_install.info", "*/ascend_*_install.info") if home else ():
        for path in sorted(Path(home or "").glob(pattern), key=lambda path: "toolkit" not in path.name):
            if match := re.search(r"^version=(\S+)", path.read_text(errors="replace"), re.MULTILINE):
                return match[1]
    return None


def judge(torch: str | None, torch_npu: str, cann: str | None) -> tuple[bool | None, str]:
    """Whether they match, or None if that is unknown, and what to do about it."""
    package = torch_npu.partition("+")[0]
    base = ".".join(re.findall(r"\d+", package)[:3])
    if re.findall(r"\d+", torch or "")[:3] != base.split("."):
        return False, f"torch_npu {torch_npu} needs torch {base}, not {torch}. Install torch=={base}."
    wanted = CANN_FOR.get(package)
    if cann is None:
        return False, f"No CANN is under ASCEND_HOME_PATH. Install CANN {wanted or ''} and source its set_env.sh."
    if wanted is None:
        return None, f"torch_npu {package} is not in this release's table. Check CANN {cann} against Ascend's."
    # A third number is a patch level, but an RC is a release of its own.
    parts = 3 if "RC" in wanted else 2
    if cann.upper().split(".")[:parts] != wanted.split(".")[:parts]:
        return False, f"torch_npu {package} was released with CANN {wanted}, not {cann}. Install one of the pair anew."
    return True, f"torch {torch}, torch_npu {torch_npu} and CANN {cann} are a matching set."
