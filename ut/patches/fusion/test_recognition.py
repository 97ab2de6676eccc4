"""A module is swapped for what it computes. One that only looks right is left alone."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.functional import gelu, silu

import mm_fsdp_ops as mm
from ut.patches.fusion.fused import assert_same, build, rows, step


class RMSNorm(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.gain, self.tiny, self.size, self.body = nn.Parameter(torch.randn(12)), 1e-5, 4, body

    def normal(self, x, dim=-1):
        return x * (x.square().mean(dim, keepdim=True) + self.tiny).rsqrt()

    def forward(self, *inputs):
        return self.body(self, *inputs)


NORMS = {
    "plain": lambda m, x: m.normal(x) * m.gain,
    "offset": lambda m, x: m.normal(x) * (1 + m.gain),
    "groups": lambda m, x: m.normal(x.unflatten(-1, (-1, 4))).flatten(-2) * m.gain,
    "gate": lambda m, x, gate: m.normal(x) * m.gain * silu(gate),
    "sigmoid gate": lambda m, x, gate: m.normal(x) * m.gain * gate.sigmoid(),
}
NOT_NORMS = {
    "centred": lambda m, x: m.normal(x - x.mean(-1, keepdim=True)) * m.gain,
    "epsilon outside": lambda m, x: x / (x.square().mean(-1, keepdim=True).sqrt() + m.tiny) * m.gain,
    "no gradient by the size": lambda m, x: x * (x.detach().square().mean(-1, keepdim=True) + m.tiny).rsqrt() * m.gain,
    "clamped input": lambda m, x: m.normal(x.clamp(-1e3, 1e3)) * m.gain,
    "clamped weight": lambda m, x: m.normal(x) * m.gain.clamp(max=100),
    "scaled in eval mode": lambda m, x: m.normal(x) * m.gain * (1 if m.training else 1.001),
    "channels first in 4-D": lambda m, x: m.normal(x, 1 if x.dim() == 4 else -1) * m.gain,
    "gate first": lambda m, x, gate: m.normal(x * silu(gate)) * m.gain,
}


def assert_fusing_changes_nothing(module, inputs, op, swapped):
    def results():
        outputs = module(*inputs)
        return outputs, torch.autograd.grad(outputs.square().sum(), [*inputs, *module.parameters()])

    expected = results()
    assert rows(mm.fuse_model(module, [op]), "swapped") == ({op} if swapped else set())
    torch.testing.assert_close(results(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", NORMS | NOT_NORMS)
def test_norms(name, backend):
    inputs = [torch.randn(2, 3, 12, requires_grad=True) for _ in range(1 + ("gate" in name))]
    assert_fusing_changes_nothing(RMSNorm((NORMS | NOT_NORMS)[name]), inputs, "rms_norm", name in NORMS)


def test_a_norm_whose_weight_is_held_elsewhere_is_left():
    norm = RMSNorm(next(iter(NORMS.values())))
    norm.gain.data = torch.empty(0)
    assert "its weight is empty" in str(mm.fuse_model(norm))


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("weight", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_norm_keeps_its_dtype(family, weight, dtype, backend):
    norm, x = build(family).model.norm.to(weight), torch.randn(5, 72 if family == "llama" else 48).to(dtype)
    expected = norm(x)
    mm.fuse_model(norm)
    torch.testing.assert_close(norm(x), expected, rtol=2e-2 if dtype == torch.bfloat16 else 1e-5, atol=1e-6)


class MLP(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.c, self.b, self.a, self.body = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), body

    def forward(self, x):
        return self.body(self, x)


MLPS = {"plain": lambda m, x: m.c(silu(m.a(x)) * m.b(x)), "in another order": lambda m, x: m.a(m.b(x) * silu(m.c(x)))}
NOT_MLPS = {
    "gelu": lambda m, x: m.c(gelu(m.a(x)) * m.b(x)),
    "clamped": lambda m, x: m.c(silu(m.a(x).clamp(max=100)) * m.b(x)),
    "scaled": lambda m, x: m.c(silu(m.a(x)) * m.b(x)) * 1.001,
    "mixes tokens": lambda m, x: m.c(silu(m.a(x)) * m.b(x.roll(1, -2))),
    "reads a weight": lambda m, x: m.c(silu(m.a(x)) * m.b(x)) + m.a.bias,
}


@pytest.mark.parametrize("name", MLPS | NOT_MLPS)
def test_mlps(name, backend):
    inputs = [torch.randn(2, 3, 8, requires_grad=True)]
    assert_fusing_changes_nothing(MLP((MLPS | NOT_MLPS)[name]), inputs, "swiglu", name in MLPS)


ELSEWHERE = []
KEEPERS = {
    "an attribute": lambda m, y: setattr(m, "size_seen", y.detach().abs().mean()),
    "a list": lambda m, y: m.notes.append(y.detach()),
    "a global": lambda m, y: ELSEWHERE.append(y.abs().mean()),
}


@pytest.mark.parametrize("kind", [MLP, RMSNorm])
@pytest.mark.parametrize("name", KEEPERS)
def test_a_module_that_keeps_something_is_left(name, kind):
    def body(m, x):
        KEEPERS[name](m, y := (MLPS if kind is MLP else NORMS)["plain"](m, x))
        return y

    (module := kind(body)).notes = []
    handle = mm.fuse_model(module, mlp_tile_tokens=2)
    ELSEWHERE.clear()
    assert not rows(handle, "swapped")
    assert "keeps something" in str(handle)
    assert not module.notes


def test_later_changes_to_a_class_or_a_config_are_honoured(monkeypatch):
    class Scaled(MLP):
        def forward(self, x):
            return self.body(self, x) * self.config.scale

    mlp, norm = Scaled(MLPS["plain"]), RMSNorm(NORMS["plain"])
    mlp.config = SimpleNamespace(scale=1)
    assert rows(mm.fuse_model(nn.ModuleList([mlp, norm])), "swapped") == {"swiglu", "rms_norm"}
    mlp.config.scale = 0
    monkeypatch.setattr(RMSNorm, "forward", lambda self, x: 0 * x)
    assert not mlp(torch.ones(2, 8)).any()
    assert not norm(torch.ones(2, 12)).any()


def test_an_mlp_that_mixes_tokens_is_not_tiled():
    assert "mixes tokens" in str(mm.fuse_model(MLP(NOT_MLPS["mixes tokens"]), [], mlp_tile_tokens=2))


def turned(x):
    return torch.cat([-x[..., 4:], x[..., :4]], -1)


def apply_rope(x, cos, sin, backwards=False):
    return x * cos[:, None] + turned(x) * (-sin if backwards else sin)[:, None]


class Attention(nn.Module):
    def forward(self, *args, **kwargs):
        return apply_rope(*args, **kwargs)


def test_each_kind_of_call_to_a_rotation_is_tried(emulated, caplog):
    module = Attention()
    assert rows(mm.fuse_model(module), "swapped") == {"rope"}
    for shape in (2, 3, 5, 8), (5, 5, 5, 8), (1, 1, 1, 8):
        inputs = torch.randn(shape), *torch.randn(2, shape[0], shape[2], 8)
        torch.testing.assert_close(module(*inputs), apply_rope(*inputs))
    assert not caplog.text
    inputs = torch.randn(2, 3, 5, 8), *torch.randn(2, 2, 5, 8)
    torch.testing.assert_close(module(*inputs, backwards=True), apply_rope(*inputs, backwards=True))
    assert "no known rotation" in caplog.text
    assert torch.autograd.grad(module(*inputs[:2], inputs[2].requires_grad_()).sum(), inputs[2])[0].any()
    with pytest.raises(TypeError):
        module()
    assert apply_rope.__name__ == "apply_rope"


def apply_own_rope(x, cos, sin):
    return x * cos[:, None] + turned(x) * sin[:, None]


class Pausing(nn.Module):
    def forward(self, pause, *inputs):
        pause()
        return apply_own_rope(*inputs)


def test_a_rotation_is_diverted_once_and_for_fused_layers_alone(patched):
    inputs = torch.randn(2, 3, 5, 8, requires_grad=True), *torch.randn(2, 2, 5, 8)

    def runs_fused(layer, pause=lambda: None):
        return layer(pause, *inputs).grad_fn.name() != "AddBackward0"

    def beside_a_fused_call():
        assert apply_own_rope is installed
        with ThreadPoolExecutor(1) as pool:
            assert [pool.submit(runs_fused, layer).result() for layer in (plain, second)] == [False, True]

    stock, first, second, plain = apply_own_rope, Pausing(), Pausing(), Pausing()
    handles, installed = [mm.fuse_model(first), mm.fuse_model(second)], apply_own_rope
    assert runs_fused(first, beside_a_fused_call)
    handles[0].undo()
    assert [runs_fused(first), runs_fused(second)] == [False, True]
    handles[1].undo()
    assert apply_own_rope is stock


CHANGES = {
    "epsilon": lambda model: setattr(model.model.norm, "variance_epsilon", 0.5),
    "activation": lambda model: setattr(model.model.layers[0].mlp, "act_fn", nn.GELU()),
    "hook on the activation": lambda model: model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *x: x[2] * 2),
    "hook on a projection": lambda model: model.model.layers[0].mlp.up_proj.register_forward_hook(
        lambda *x: x[2].cumsum(1)
    ),
    "hook on the head": lambda model: model.lm_head.register_forward_hook(lambda *x: x[2].cumsum(1) / 2),
    "gradient hook on the head": lambda model: model.lm_head.register_full_backward_hook(lambda m, x, y: (2 * x[0],)),
    "forward of a norm": lambda model: setattr(model.model.norm, "forward", torch.tanh),
    "resized": lambda model: model.resize_token_embeddings(120, mean_resizing=False),
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_model_is_honoured(name, when, patched):
    def changed(fuse):
        model = build("llama")
        if fuse == "before":
            mm.fuse_model(model, mlp_tile_tokens=5)
        CHANGES[name](model)
        if fuse == "after":
            mm.fuse_model(model, mlp_tile_tokens=5)
        return step(model)

    assert_same(changed(when), changed(None))
