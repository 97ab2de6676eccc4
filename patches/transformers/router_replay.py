"""Router replay: each token goes to the experts that the batch names in `routed_experts`.

Every family's router picks by one call of `topk`. That call is answered with the given experts and their live scores,
and the family's own code then normalises those. The picks go to each layer as a keyword, which a checkpoint keeps.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from mm_fsdp_ops.core.autograd import in_backward_pass
from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.core.patching import Editor
from mm_fsdp_ops.patches.transformers.checkpointing import wrap_layer
from mm_fsdp_ops.patches.transformers.hooks import add_hook, on_modelling_files
from mm_fsdp_ops.patches.transformers.structure import classes_in, expert_counts
from mm_fsdp_ops.sequence.scope import Scope

KEY, LAYER_KEY = "routed_experts", "router_replay"
_TOP_K = torch.topk, Tensor.topk


class _Replay:
    """For one forward call. This is a plain class, since it passes through FSDP2 as a keyword."""

    def __init__(self, picks: dict[nn.Module, Tensor], experts: int) -> None:
        self.picks = picks
        """`[tokens, k]`, for each layer that has experts."""
        self.experts = experts
        self.replayed: set[nn.Module] = set()


def install(editor: Editor, skipped_families: Collection[str]) -> None:
    def wrap_layers(module: ModuleType) -> None:
        classes = classes_in(module)
        if any(word in item.__name__.lower() for item in classes for word in ("expert", "moe")):
            for item in classes:
                if issubclass(item, GradientCheckpointingLayer) and "forward" in vars(item):
                    wrap_layer(editor, item, _replaying)

    on_modelling_files(editor, skipped_families, wrap_layers)
    add_hook(editor, "router replay", _with_replay)


@contextmanager
def _with_replay(model: Any, scope: Scope, arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if arguments.get(KEY) is None or KEY in scope.parameters:
        yield {}
        return
    replay = _replay_of(model, scope, arguments[KEY])
    yield {KEY: None, LAYER_KEY: replay}
    if replay.replayed != replay.picks.keys():
        _refuse(scope.model, "does not hand its keywords to its layers, or its routers do not pick by topk")


@torch.compiler.disable
def _replay_of(model: Any, scope: Scope, given: Any) -> _Replay:
    stacks = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    layers = next((list(stack) for stack in stacks if any(map(_block_in, stack))), [])
    sparse = [layer for layer in layers if _block_in(layer) is not None]
    if not sparse:
        raise InputError(f"The batch has {KEY}, but {scope.model} has no experts. Leave it out.")
    experts, for_a_token = expert_counts(model.config.get_text_config())
    wanted = f"[rows, tokens, {len(layers)} layers or the {len(sparse)} with experts, {for_a_token}]"
    is_tensor = isinstance(given, Tensor) and given.dim() == 4 and not given.is_floating_point()
    shapes = [(*(scope.shape or ()), len(each), for_a_token) for each in (layers, sparse)]
    if not is_tensor or given.shape not in shapes:
        found = f"{given.dtype}, {tuple(given.shape)}" if isinstance(given, Tensor) else type(given).__name__
        raise InputError(f"{KEY} is {found} for tokens of {scope.shape} on this rank. Pass integers shaped {wanted}.")
    if (highest := int(given.int().max())) >= experts:
        raise InputError(f"{KEY} has the expert {highest}, but {scope.model} has {experts}. Count them from 0.")
    if any(_is_checkpointed(part) for layer in sparse for part in list(_unwrapped(layer).modules())[1:]):
        _refuse(scope.model, "checkpoints parts of a layer, whose recomputation would route anew")
    columns = zip(layers if given.shape[2] == len(layers) else sparse, given.flatten(0, 1).unbind(1), strict=True)
    return _Replay({_unwrapped(layer): picks for layer, picks in columns if layer in sparse}, experts)


def _is_checkpointed(module: nn.Module) -> bool:
    own_forward = vars(module).get("forward")
    return isinstance(module, ActivationWrapper) or getattr(own_forward, "func", None) is checkpoint


def _unwrapped(layer: nn.Module) -> nn.Module:
    return getattr(layer, "_checkpoint_wrapped_module", layer)


def _block_in(layer: nn.Module) -> nn.Module | None:
    """The module in whose call the layer's router runs, and no attention."""
    block = next((module for module in layer.modules() if "experts" in module._modules), None)
    return getattr(block, "router", None) if block is _unwrapped(layer) else block


def _replaying(forward: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable
    def run(layer: nn.Module, replay: _Replay, *args: Any, **kwargs: Any) -> Any:
        block, picker = _block_in(layer), _Picker(replay.picks[layer], replay.experts)
        assert block is not None
        if layer in replay.replayed and not in_backward_pass():
            _refuse(type(layer).__name__, "runs several times in a pass, and has only one set of picks")
        with (
            block.register_forward_pre_hook(lambda *_: picker.enter()),
            block.register_forward_hook(lambda *_: picker.leave(), always_call=True),
        ):
            output = forward(layer, *args, **kwargs)
        # DeepSeek-V4's first layers look a token's experts up in a fixed table, in the rollout too.
        if picker.has_answered or any(type(part).__name__.endswith("HashRouter") for part in block.modules()):
            replay.replayed.add(layer)
        return output

    @functools.wraps(forward)
    def layer_forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        replay = kwargs.pop(LAYER_KEY, None)
        if replay is None or layer not in replay.picks:
            return forward(layer, *args, **kwargs)
        return run(layer, replay, *args, **kwargs)

    return layer_forward


class _Picker(TorchFunctionMode):
    """Answers a router's `topk`. Some routers first mask the experts outside their best groups, which is undone."""

    def __init__(self, picks: Tensor, experts: int) -> None:
        super().__init__()
        self._picks, self._experts = picks, experts
        self._masked: tuple[Tensor, Tensor] | None = None
        self._is_active = self.has_answered = False

    def enter(self) -> None:
        self._is_active = True
        self.__enter__()

    def leave(self) -> None:
        if self._is_active:
            self._is_active, self._masked = False, None
            self.__exit__(None, None, None)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function is Tensor.masked_fill:
            self._masked = result, args[0]
        if function not in _TOP_K or (args[0].shape[-1], result.indices.numel()) != (
            self._experts,
            self._picks.numel(),
        ):
            return result
        scores = self._masked[1] if self._masked and self._masked[0] is args[0] else args[0]
        given = self._picks.to(result.indices).view_as(result.indices)
        # A rollout has no record for its last token. Engines fill such rows with -1, or with zeros.
        equal_pairs = (given[..., None] == given[..., None, :]).sum((-1, -2), dtype=torch.int32)[..., None]
        is_missing = (given < 0).any(-1, keepdim=True) | (equal_pairs > given.shape[-1])
        picks, self.has_answered = torch.where(is_missing, result.indices, given), True
        return torch.return_types.topk((scores.gather(-1, picks), picks))


def _refuse(name: str, problem: str) -> NoReturn:
    raise UnsupportedError(f"{name} {problem}, so {KEY} cannot be replayed. Leave it out.")
