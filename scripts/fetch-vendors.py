#!/usr/bin/env python3
"""Fetches the vendors' code that tests run, from pip's configured index into a folder. It takes about 1 GB.

Usage: scripts/fetch-vendors.py FOLDER, with the Python that runs the tests. Then set VENDOR_CODE to that folder.
Nothing is built or put into the environment, and no dependency is followed, so torch stays as it is.
"""

import io
import subprocess
import sys
import tarfile
from pathlib import Path

from pip._internal.commands import create_command

TORCH_NPU = "torch_npu==2.14.0"
"""A wheel that the tests open themselves."""
OLDEST_TORCH_NPU = "torch_npu==2.7.1"
"""It has a folder of its own, so that `wheels` holds one release of each package."""
PACKAGES = """
    flash-attn-4==4.0.0b43 quack-kernels==0.6.5 apache-tvm-ffi==0.1.16 torch-c-dlpack-ext==0.1.5
    nvidia-cutlass-dsl==4.9.0 nvidia-cutlass-dsl-libs-base==4.9.0 nvidia-cutlass-dsl-libs-core==4.9.0
    nvidia-cutlass-dsl-libs-cu12==4.9.0 cuda-bindings==12.9.11 cuda-pathfinder==1.10.2
    flash-linear-attention==0.6.2 fla-core==0.6.2 triton==3.7.1 einops==0.8.2 liger-kernel==0.8.7
"""
"""Wheels that the tests import."""
FLASH_ATTN_RELEASES = "2.7.4.post1", "2.8.3.post2"
FLASH_ATTN_FILES = "flash_attn/__init__.py", "flash_attn/flash_attn_interface.py", "hopper/flash_attn_interface.py"


def pip(command: str, *arguments: str | Path) -> None:
    subprocess.run(
        [sys.executable, "-m", "pip", command, "-qq", "--no-deps", "--only-binary=:all:", *arguments], check=True
    )


def source_archive(name: str, version: str) -> tarfile.TarFile:
    """`pip download` would run the archive's setup.py, so borrow only pip's finder and its connection."""
    command = create_command("download")
    options, _ = command.parse_args(["--no-binary", name])
    with command.main_context():
        connection = command.get_default_session(options)
        for found in command._build_package_finder(options, connection).find_all_candidates(name):
            if str(found.version) == version:
                response = connection.get(found.link.url_without_fragment, headers={"Accept-Encoding": "identity"})
                response.raise_for_status()
                return tarfile.open(fileobj=io.BytesIO(response.content))
    sys.exit(f"pip's index has no source archive of {name} {version}.")


def fetch(folder: Path) -> None:
    pip("download", "--dest", folder / "wheels", TORCH_NPU)
    # It is only read, so it need not suit this Python.
    pip("download", "--dest", folder / "oldest-wheels", "--python-version=3.11", OLDEST_TORCH_NPU)
    pip("install", "--no-compile", "--upgrade", "--target", folder / "packages", *PACKAGES.split())
    for release in FLASH_ATTN_RELEASES:
        with source_archive("flash-attn", release) as archive:
            for name in FLASH_ATTN_FILES:
                path = folder / "flash-attn" / release / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(archive.extractfile(f"flash_attn-{release}/{name}").read())


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    fetch(Path(sys.argv[1]))
