"""The rig: runs the real torch_npu wheel on a CPU. `scripts/npu-rig.sh COMMAND` starts it.

torch_npu is a layer over CANN, Ascend's runtime. The rig replaces CANN and leaves torch_npu as it is, so the wheel's
own allocator, argument checks, autograd, process group and FSDP2 patches all run.

    __main__.py   runs a command with the rig in its environment, and sums up the findings
    build.py      fetches the wheel, and compiles cann/
    cann/         the stand-in for CANN and HCCL. Device memory is host memory, and kernels do nothing
    startup/      installs values.py in every Python process that imports torch_npu
    values.py     lets torch_npu run each operator, and then computes the values on the CPU
    on_cpu.py     how to compute them, for the operators that torch's CPU backend lacks
    library.py    calls from Python into cann/, and the place in the source that a finding names
    findings.py   reads what the processes have logged
"""
