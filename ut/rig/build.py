"""Fetches the torch_npu wheel that goes with the installed torch, and compiles the stand-in for CANN."""

import fcntl
import hashlib
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from mm_fsdp_ops.checks.ascend_versions import CANN_FOR

SOURCES = Path(__file__).with_name("cann")
LIBRARIES = "ascendcl acl_op_compiler acl_tdt_channel ge_runner graph hccl hcomm nnopbase opapi"
"""torch_npu opens CANN under these names. All of them lead to our one library."""
VENDOR_NAME = re.compile(rb"(?<=\0)(?:acl[A-Za-z]\w+|(?:Hccl|Msprof|rt)[A-Z]\w+)(?=\0)")
COLLECTIVE = re.compile("Hccl(All|Reduce|Gather|Scatter)")
LEFT_OUT = re.compile("HcclCreateSubComm|HcclCommInitCluster|SilentCheck|MemcpyBatch|HostRegister|ErrorVerbose|ValueW")
"""Optional functions whose stubs would lose work. Without them torch_npu takes another way, as on an older CANN."""


class Rig(NamedTuple):
    packages: Path
    """Holds torch_npu."""
    cann: Path


def prepare() -> Rig:
    """The first call takes about half a minute. What it makes is kept in the environment's folder."""
    release = importlib.metadata.version("torch").partition("+")[0]
    if release not in CANN_FOR:
        sys.exit(f"npu-rig: there is no known torch_npu for torch {release}. Try MM_PINS=torch==2.13.0.")
    home = Path(sys.prefix, "npu-rig", release)
    home.mkdir(parents=True, exist_ok=True)
    recipe = b"".join(path.read_bytes() for path in [*sorted(SOURCES.iterdir()), Path(__file__)])
    rig = Rig(home / "packages", home / f"cann-{hashlib.sha256(recipe).hexdigest()[:12]}")

    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Two runs may start at once.
        for folder, make in (rig.packages, _fetch), (rig.cann, _compile):
            if not folder.exists():
                shutil.rmtree(partial := home / "partial", ignore_errors=True)
                make(partial, rig, release)
                partial.rename(folder)
    return rig


def _fetch(folder: Path, rig: Rig, release: str) -> None:
    print(f"npu-rig: fetching torch_npu {release}", file=sys.stderr)
    _run(sys.executable, "-m", "pip", "install", "-qq", "--no-deps", "--target", folder, f"torch_npu=={release}")


def _compile(folder: Path, rig: Rig, release: str) -> None:
    compiler = os.environ.get("CXX", "c++")
    if not shutil.which(compiler):
        sys.exit(f"npu-rig: there is no {compiler}. Install a C++17 compiler, or name one in CXX.")
    print("npu-rig: compiling the stand-in for CANN", file=sys.stderr)
    for name in "lib64", "runtime", "opp", "compiler":  # torch_npu looks for these when it is imported.
        (folder / name).mkdir(parents=True)
    (folder / "ascend_toolkit_install.info").write_text(f"version={CANN_FOR[release]}\n")
    (stubs := folder / "stubs.cpp").write_text(_stubs(rig.packages / "torch_npu"))

    flags = "-std=c++17", "-shared", "-fPIC", "-pthread", f'-DCANN_VERSION="{CANN_FOR[release]}"'
    _run(compiler, *flags, "-c", stubs, "-o", folder / "stubs.o")  # Optimising thousands of stubs would only take time.
    _run(compiler, *flags, "-O2", *SOURCES.glob("*.cpp"), folder / "stubs.o", "-o", folder / "lib64/librig.so")
    for name in LIBRARIES.split():
        (folder / f"lib64/lib{name}.so").symlink_to("librig.so")


def _stubs(package: Path) -> str:
    """A stub for each of CANN's functions that the wheel names. They are weak, so one in cann/ takes its place."""
    names = set()
    for binary in package / "lib/libtorch_npu.so", *package.glob("_C*.so"):
        names |= {name.decode() for name in VENDOR_NAME.findall(binary.read_bytes())}
    kernels = {name.removesuffix("GetWorkspaceSize") for name in names if name.startswith("aclnn")}
    names |= kernels | {f"{name}GetWorkspaceSize" for name in kernels}

    lines = ['extern "C" {', "int rig_kernel(const char*);", "static char object[4096];"]
    for name in sorted(name for name in names if not LEFT_OUT.search(name)):
        if name in kernels or COLLECTIVE.match(name):
            result = f'rig_kernel("{name}")'
        elif re.match("acl(op)?Create", name):  # These return an object, which must not be null.
            result = "(long)object"
        else:
            result = "0"
        lines.append(f"__attribute__((weak)) long {name}() {{ return {result}; }}")
    return "\n".join([*lines, "}\n"])


def _run(*command: str | Path) -> None:
    if subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit(f"npu-rig: {command[0]} failed, so the rig is not set up.")
