"""Runs one rank of a job with no device, no weights and no peers. All of it rests on private parts of torch.

Floating-point tensors are fake: they have a shape and no values. Integers stay real, since the code plans by them.
"""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mm_fsdp_ops.bench.fit.memory import Memory
from mm_fsdp_ops.ops.attention.kernels.interface import Gradients, Partial
from mm_fsdp_ops.ops.attention.kernels.torch_cpu import CpuFlash
from mm_fsdp_ops.ops.loss import tiles
from mm_fsdp_ops.ops.recurrence import tiles as recurrence_tiles
from mm_fsdp_ops.ops.recurrence.interface import Tokens
from mm_fsdp_ops.ops.sparse_attention import indexer
from mm_fsdp_ops.ops.sparse_attention.kernels import gather
from mm_fsdp_ops.training.startup import apply_transformers_attention_patch

aten = torch.ops.aten
_FACTORIES = {f"aten::{name}" for name in ("empty", "empty_strided", "zeros", "ones", "full", "rand", "randn")}


class _Scan(torch.autograd.Function):
    """It holds what a recurrence's kernel does between its passes. The real loop would take minutes on fake tensors."""

    @staticmethod
    def forward(ctx: Any, runs: int, initial: Tensor | None, *inputs: Any) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(initial, *inputs)
        tokens = Tokens(*inputs)
        return torch.empty_like(tokens.v), tokens.v.new_empty(runs, *tokens.state_shape, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, *(None if saved is None else torch.empty_like(saved) for saved in ctx.saved_tensors)


@contextmanager
def patched() -> Iterator[None]:
    """Apply our patch, over a stand-in for the kernel of recurrent layers."""
    kernel = recurrence_tiles.KERNEL

    def scan(tokens: Tokens, options: Any, lengths: Any, initial: Tensor | None, wants_final: bool) -> Any:
        if type(tokens.v) is Tensor:  # Real tensors, with which the patch tries a family's functions.
            return kernel.scan(tokens, options, lengths, initial, wants_final)
        return _Scan.apply(len(lengths) if wants_final else 0, initial, *tokens)

    stand_in = mock.patch.object(recurrence_tiles, "KERNEL", kernel._replace(scan=scan))
    with stand_in, apply_transformers_attention_patch("torch"):
        yield


@contextmanager
def alone_as(rank: int, ranks: int) -> Iterator[None]:
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextmanager
def faking(memory: Memory) -> Iterator[None]:
    """Attention holds what a fused kernel does: its results, whatever the documents and windows."""

    def forward(kernel: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Partial:
        lse = q.new_empty(len(q), q.shape[2], q.shape[1], dtype=torch.float32)
        return Partial(q.new_empty(*q.shape[:3], v.shape[3]), lse)

    def backward(kernel: Any, dout: Tensor, *inputs: Any) -> Gradients:
        return Gradients(*(x.new_empty(x.shape) for x in inputs[:3]))

    def no_picks(positions: Tensor, count: int, size: int) -> Tensor:
        return torch.empty(0).new_empty(
            len(positions), count, dtype=torch.int32
        )  # As real integers they would be large.

    kernel: Any = {"forward": forward, "backward": backward, "gap": lambda *_: None, "shortcut": lambda *_: None}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(indexer, "all_entries", no_picks))
        for module, name in (tiles, "_parts"), (gather, "slices_of"), (indexer, "slices_of"), (indexer, "tiles_of"):
            stack.enter_context(mock.patch.object(module, name, functools.partial(_last_few, getattr(module, name))))
        for context in mock.patch.multiple(CpuFlash, **kernel), memory.following_resizes(), _Faking(memory):
            stack.enter_context(context)
        yield


def _last_few(tiles_of: Any, *arguments: Any) -> list[Any]:
    """A loop may have thousands of tiles, and each needs what the one before did, or a little more."""
    return list(tiles_of(*arguments))[-3:]


def make_fake(model: nn.Module) -> None:
    @functools.cache
    def fake(x: Tensor) -> Tensor:
        y = torch.zeros(x.shape, dtype=x.dtype)
        return nn.Parameter(y, x.requires_grad) if isinstance(x, nn.Parameter) else y

    for module in model.modules():
        for tensors in module._parameters, module._buffers:
            tensors.update({name: fake(x) for name, x in tensors.items() if x is not None})  # type: ignore[misc]


class _Faking(TorchDispatchMode):
    def __init__(self, memory: Memory) -> None:
        super().__init__()
        self._memory, self._fake = memory, FakeTensorMode(allow_non_fake_inputs=True)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # It calls again with its local tensors.
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # DTensor is inferring whole shapes.
            return func(*args, **kwargs or {})
        if func.namespace == "mm_fsdp_ops":  # Attention whose results are kept. Its operators must come here too.
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)
        result = self._run(func, FakeTensor in types, args, kwargs or {})
        if not func.is_view:
            for x in [result] if isinstance(result, Tensor) else tree_leaves(result):
                if isinstance(x, Tensor) and not x.is_meta:
                    self._memory.note(x)
        return result

    def _run(self, func: Any, has_fakes: bool, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.namespace == "c10d":
            return _collective(func, args)
        if not has_fakes:
            makes_floats = func._schema.name in _FACTORIES and (kwargs.get("dtype") or torch.float32).is_floating_point
            with self._fake if makes_floats else nullcontext():
                return func(*args, **kwargs)
        if func is aten._local_scalar_dense.default:
            return False if args[0].dtype == torch.bool else 0
        if func._schema.is_mutable and type(args[0]) is Tensor and "out" not in kwargs:
            return args[0]
        result = func(*args, **kwargs)
        if func is aten.topk.default:  # Routing is taken to be even.
            choices = args[0].shape[args[2] if len(args) > 2 else -1]
            return result[0], torch.arange(result[1].numel()).remainder_(choices).view(result[1].shape)
        return result


def _collective(func: Any, args: Any) -> Any:
    """Each peer is taken to have sent what this rank does."""
    if func is torch.ops.c10d.alltoall_base_.default and type(args[0]) is Tensor:
        args[0].copy_(args[1])
    work = torch._C._distributed_c10d.FakeWork().boxed()
    return work if len(func._schema.returns) == 1 else (args[0], work)
