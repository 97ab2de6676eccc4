"""Small programs for test_rig.py to run on the rig, each with one fault or with its cure. The argument names some."""

import io
import sys

import torch
import torch.distributed as dist
import torch_npu  # noqa: F401

from ut.rig import library


def missing_wait(cured):
    x, side = torch.ones(64, device="npu"), torch.npu.Stream()
    if cured:
        side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        x.sin()


def memory_reused_too_soon(cured):
    x, side = torch.ones(64, device="npu"), torch.npu.Stream()
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        x.cos()
    if cured:
        x.record_stream(side)
    del x
    torch.zeros(64, device="npu")


def _copied_to_the_host(cured):
    on_host = torch.empty(64, pin_memory=True).copy_(torch.ones(64, device="npu"), non_blocking=True)
    if cured:
        torch.npu.synchronize()
    return on_host


def host_reads_too_soon(cured):
    _copied_to_the_host(cured).exp()


def host_lists_too_soon(cured):
    _copied_to_the_host(cured).tolist()


def numpy_reads_too_soon(cured):
    _copied_to_the_host(cured).numpy()


def host_saves_too_soon(cured):
    torch.save(_copied_to_the_host(cured), io.BytesIO())


def collective_not_waited_for(cured):
    work = dist.all_reduce(x := torch.ones(64, device="npu"), async_op=True)
    if cured:
        work.wait()
    x.tanh()


def tensor_left_on_the_cpu(cured):
    index = torch.tensor([0, 1], device="npu" if cured else "cpu")
    torch.ones(4, device="npu").index_select(0, index)


def index_left_on_the_cpu(cured):
    torch.ones(4, device="npu")[torch.tensor([0, 1], device="npu" if cured else "cpu")]


def dtype_that_hccl_lacks(cured):
    dist.all_reduce(
        torch.ones(4, dtype=torch.float32 if cured else torch.bfloat16, device="npu"), dist.ReduceOp.PRODUCT
    )


def second_device(cured):
    torch.ones(4, device="npu:0" if cured else "npu:1")


if __name__ == "__main__":
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    for name in sys.argv[1:]:
        library.report("start of", name)
        try:
            globals()[name.removesuffix(":cured")](name.endswith(":cured"))
        except RuntimeError as error:  # torch_npu may refuse it too.
            print(name, error)
        torch.npu.synchronize()
        torch.npu.empty_cache()
    dist.destroy_process_group()
