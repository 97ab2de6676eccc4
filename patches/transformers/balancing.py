"""A mixture of experts' balancing loss, over the real tokens that all ranks hold of one micro-batch.

It is `E * sum_e(picks_e * probability_e) / rows^2`, with each of the three summed over tokens and layers. That is no
sum over tokens, so ranks add up the three first. Router logits carry a note of their batch from the backbone to
transformers' `load_balancing_loss_func`, which TRL calls outside the model's forward.
"""

from __future__ import annotations

import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from mm_fsdp_ops.core.devices import sent_to
from mm_fsdp_ops.core.errors import UnsupportedError
from mm_fsdp_ops.core.patching import Editor, locate, names_used_by
from mm_fsdp_ops.distributed import state as parallel
from mm_fsdp_ops.patches.transformers import checkpointing, loss
from mm_fsdp_ops.patches.transformers.hooks import add_step
from mm_fsdp_ops.patches.transformers.structure import balances
from mm_fsdp_ops.sequence.documents import IGNORED
from mm_fsdp_ops.sequence.scope import Scope

FUNCTION = "load_balancing_loss_func"
_NOTE = "_mm_fsdp_ops_routing"
_TURN_OFF = "Set output_router_logits=False, or in TRL router_aux_loss_coef=0."


@dataclass
class _Routing:
    """What the balancing loss needs to know of one forward call."""

    logits: tuple[Tensor, ...]
    real: Tensor | bool
    """How many real tokens each of this rank's stands for, or whether all stand for one."""
    own_targets: int | None
    """Given if a token may stand for several targets."""
    lost_gradients: bool
    in_check: bool
    unweighted: Tensor | None = None
    """The loss, once it has been computed."""
    weighted: Tensor | None = None
    """This rank's share of it in a step, which the head adds to its loss."""


def install(editor: Editor) -> None:
    add_step(editor, "balancing", _look_at_output)
    _replace(editor, vars(locate("transformers.models.mixtral.modeling_mixtral")))  # TRL takes it for every family.


def replace_function_of(editor: Editor, forward: Callable[..., Any]) -> None:
    """Replace the function that this forward calls, if any. Each family's module has a copy."""
    if FUNCTION in names_used_by(forward):
        _replace(editor, inspect.unwrap(forward).__globals__)


def _replace(editor: Editor, names: dict[str, Any]) -> None:
    stock = names.get(FUNCTION)
    if stock is None or getattr(stock, _NOTE, None) is editor:
        return

    @functools.wraps(stock)
    @torch.compiler.disable
    def balancing_loss(gate_logits: Any, *args: Any, **kwargs: Any) -> Any:
        routing = _routing_of(gate_logits) if editor.active else None
        if routing is None or not _is_the_usual_loss(stock):
            return stock(gate_logits, *args, **kwargs)
        return _exact_loss(routing, *args, **kwargs)

    setattr(balancing_loss, _NOTE, editor)
    editor.set(names, FUNCTION, balancing_loss, f"{names['__name__']}.{FUNCTION}", watched=False)


def _routing_of(logits: Any) -> _Routing | None:
    """None unless these are all the logits of one noted call."""
    routing = getattr(logits[0], _NOTE, None) if isinstance(logits, tuple) and logits else None
    if routing is None or len(logits) != len(routing.logits):
        return None
    return routing if all(getattr(layer, _NOTE, None) is routing for layer in logits) else None


@functools.cache
def _is_the_usual_loss(function: Callable[..., Any]) -> bool:
    generator = torch.Generator().manual_seed(0)
    logits = tuple(3 * torch.randn(6, 5, generator=generator, dtype=torch.float32, device="cpu") for _ in range(3))
    mask = torch.tensor([[1, 1, 1], [1, 0, 0]], device="cpu")
    with suppress(Exception):  # A function of another kind fails in any way.
        picks, probabilities, rows = _sums(logits, mask.flatten().bool(), 2)
        return torch.allclose(function(logits, 5, 2, mask), 5 * (picks * probabilities).sum() / rows**2)
    return False


def _look_at_output(model: Any, scope: Scope, arguments: dict[str, Any]) -> None:
    scope.after_forward.append(functools.partial(_after_forward, model, scope, arguments))


@torch.compiler.disable
def _after_forward(model: Any, scope: Scope, arguments: dict[str, Any], output: Any) -> Any:
    if scope.outermost.record is None:  # The other ranks may not be making this call, so the stock loss stays.
        scope.outermost.has_exact_balancing_loss = getattr(output, "aux_loss", None) is not None
        return output
    if scope.is_sharded and isinstance(output, tuple) and model.base_model is model and balances(model, arguments):
        raise UnsupportedError(
            f"Router logits of a shard cannot be found in a tuple. Pass return_dict=True. {_TURN_OFF}"
        )
    _attach_routing(model, scope, output)
    return _with_unweighted_aux_loss(scope, output)


def _attach_routing(model: Any, scope: Scope, output: Any) -> None:
    """Give the router logits in a backbone's output their note."""
    logits = output.get("router_logits") if isinstance(output, OrderedDict) else None
    if not isinstance(logits, tuple) or not logits or scope.shape is None:
        return
    if not all(isinstance(layer, Tensor) and not hasattr(layer, _NOTE) for layer in logits):
        return
    has_no_graph = model.training and torch.is_grad_enabled() and not any(layer.requires_grad for layer in logits)
    lost_gradients = has_no_graph and checkpointing.is_reentrant(model)
    own_targets = scope.outermost.record.own_targets if scope.outermost.record else None
    routing = _Routing(
        logits, _real_tokens(scope, logits[0].device), own_targets, lost_gradients, scope.outermost.in_check
    )
    output["router_logits"] = tuple(_Returned.apply(layer, scope.is_sharded) for layer in logits)
    for layer in output["router_logits"]:
        setattr(layer, _NOTE, routing)


class _Returned(torch.autograd.Function):
    """The logits that the caller sees. The exact loss reads those in the note, so a gradient here is another loss's."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, is_shard: bool) -> Tensor:
        ctx.is_shard = is_shard
        ctx.set_materialize_grads(False)  # When DDP looks for unused weights, it visits every output.
        return logits.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if ctx.is_shard and grad is not None:
            _refuse_own_loss()
        return grad, None


def _real_tokens(scope: Scope, device: torch.device) -> Tensor | bool:
    """A batch of one token is the filler for an empty pack, and a rank with no tokens of its own runs one too."""
    assert scope.shape is not None
    if (shard := scope.boundaries.shard) is not None:
        has_tokens = shard.count > 0 and len(shard.real) > 1
        if has_tokens and shard.tree is not None:
            return sent_to(device, shard.copies[shard.held[shard.rank]].astype("int32"))
        return has_tokens
    mask = scope.outermost.padding if scope.padding is None else scope.padding
    return scope.shape != (1, 1) and (mask is None or mask[:, -scope.shape[1] :].flatten() != 0)


def _with_unweighted_aux_loss(scope: Scope, output: Any) -> Any:
    """A head returns the term that it added to its loss, but `aux_loss` is to be that of the micro-batch."""
    if not isinstance(output, dict | tuple):
        return output
    items = output if isinstance(output, dict) else dict(enumerate(output))
    routing = next(filter(None, map(_routing_of, items.values())), None)
    if routing is None or routing.unweighted is None:
        if scope.is_sharded and isinstance(items.get("aux_loss"), Tensor):
            _refuse_own_loss()
        return output
    scope.outermost.has_exact_balancing_loss = True
    for name, value in list(items.items()):
        if value is not None and value is routing.weighted:
            items[name] = routing.unweighted
    return output if isinstance(output, dict) else tuple(items.values())


def _refuse_own_loss() -> NoReturn:
    raise UnsupportedError(
        "Under context parallelism a rank has the router logits of its own tokens alone, and this loss on them is not "
        f"transformers' usual {FUNCTION}, which is known to be exact there. {_TURN_OFF}"
    )


def _sums(logits: tuple[Tensor, ...], real: Tensor | bool, top_k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Over the real tokens of all layers: each expert's picks, its probability, and the number of rows."""
    device, (tokens, experts) = logits[0].device, logits[0].shape
    mask = real.to(device) if isinstance(real, Tensor) else torch.full((tokens,), real, device=device)
    counted = mask[:, None].expand(-1, top_k).flatten().int()
    picks, probabilities = counted.new_zeros(experts), torch.zeros(experts, dtype=torch.float32, device=device)
    for layer in logits:
        # A softmax in 16 bits has ties that decide picks, so it keeps the dtype that the stock loss has.
        weights = torch.where(mask[:, None].bool(), layer.to(device), 0).softmax(-1)
        picks.index_add_(0, weights.topk(top_k).indices.flatten(), counted)
        probabilities = probabilities + (weights.float() * mask[:, None]).sum(0)
    return picks.float(), probabilities, mask.sum().float() * len(logits)


def _exact_loss(routing: _Routing, num_experts: int, top_k: int = 2, attention_mask: Tensor | None = None) -> Tensor:
    """Every rank gets the value of one process, and gradients whose mean over the ranks is that of one process."""
    if routing.lost_gradients:
        raise UnsupportedError(
            "Reentrant checkpointing cuts the router logits off from the graph, so the balancing loss would train "
            "nothing. Pass gradient_checkpointing_kwargs={'use_reentrant': False}."
        )
    picks, probabilities, rows = _sums(routing.logits, routing.real, top_k)
    if routing.in_check:  # This term is known to be exact, and the checker looks for others.
        routing.unweighted = 0 * probabilities.sum()
        return routing.unweighted
    targets = loss.current_targets()
    keywords = targets.keywords if targets else {}
    own = (keywords["shift_labels"] != IGNORED).sum().to(rows) if keywords else rows
    if keywords and routing.own_targets is not None:
        own = torch.full_like(rows, routing.own_targets)
    totals = torch.cat([picks, probabilities.detach(), torch.stack([rows, own])])
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    if ranks > 1:
        dist.all_reduce(totals, group=parallel.current and parallel.current.world_group)
    all_picks, all_probabilities, all_rows, all_targets = totals.split([len(picks), len(picks), 1, 1])
    slopes = num_experts * all_picks / all_rows.clamp(min=1) ** 2
    value = (slopes * all_probabilities).sum()
    zero = (slopes * (probabilities - probabilities.detach())).sum()  # It has this rank's part of the gradient.
    routing.unweighted = value + ranks * zero
    if "num_items_in_batch" not in keywords:
        return routing.unweighted
    # Each target bears the loss once, as it does its cross entropy. So accumulation takes a mean over micro-batches.
    divisor = keywords["num_items_in_batch"]
    if isinstance(divisor, Tensor):
        divisor = divisor.to(own)
    routing.weighted = (value * own + zero * all_targets[0]) / divisor
    return routing.weighted
