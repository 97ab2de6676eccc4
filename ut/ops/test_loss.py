"""Whatever is done to deferred logits gives what it gives on real ones."""

import random
from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.nn.functional import cross_entropy, linear
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.loss import cases, tiles
from mm_fsdp_ops.ops.loss.deferred import DeferredLogits, LogitsTape
from mm_fsdp_ops.ops.tokenwise.suite import Draw, both_passes, compare, converted
from mm_fsdp_ops.ops.verification import assert_close

CPU, WORDS = torch.device("cpu"), 41
TARGETS = torch.tensor([[3, -100, 7, 0, 30], [-100, -100, 12, 5, 1]])


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "TILE_LOGITS", 3 * WORDS)
    monkeypatch.setattr(tiles, "BACKWARD_TOKENS", 5)


def loss(z, targets=TARGETS, **options):
    return cross_entropy(z.reshape(-1, z.size(-1)), targets.flatten(), **options)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return z * 0.5

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z)
        return z.square().sum()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


def overwritten(z, *_):
    view, scaled = z.view(-1, WORDS), z * 2
    z[..., 20:25] = -1e4
    return loss(view) + loss(scaled)


def without_gradient(z, *_):
    with torch.no_grad():
        frozen = z * 2
    return loss(z + frozen) + loss(z.detach())


def peeked(z, *_):
    with torch.no_grad():
        z.argmax(-1)
    return loss(z)


FOLLOWED = {
    "mean": lambda z, *_: loss(z),
    "sum, scaled": lambda z, *_: loss(z, reduction="sum") / 7,
    "for each token": lambda z, *_: loss(z, reduction="none"),
    "another ignore_index": lambda z, *_: loss(z, TARGETS.clamp(min=0), ignore_index=0),
    "softcap": lambda z, *_: loss(torch.tanh(z / 2) * 2),
    "numbers first": lambda z, *_: loss(1 - 2 * -z + torch.tensor(3.0)),
    "a trained value for each word": lambda z, other, vector: loss(vector * z + vector[None].cos()),
    "two products": lambda z, other, vector: loss((z + other * 0.5).to(z.dtype)),
    "one product twice": lambda z, *_: loss(z * z.sigmoid()),
    "shifted": lambda z, *_: loss(z[..., :-1, :].contiguous(), TARGETS[:, 1:]),
    "masked": lambda z, *_: loss(z[TARGETS > 0], TARGETS[TARGETS > 0]),
    "fewer words": lambda z, other, vector: loss((z + vector)[:, :, :35]),
    "one row, fewer words": lambda z, *_: loss(z[0, ..., :35], TARGETS[0]),
    "two losses": lambda z, *_: loss(z) + 3 * loss(z[:1] / 2, TARGETS[1:]),
    "without gradient": without_gradient,
}
WHOLE = {
    "z-loss": lambda z, *_: loss(z) + z.logsumexp(-1).square().mean(),
    "smoothing": lambda z, *_: loss(z, label_smoothing=0.1),
    "class weights": lambda z, other, vector: loss(z, weight=vector.detach().abs()),
    "words first": lambda z, *_: cross_entropy(z.mT, TARGETS),
    "a value for each token": lambda z, *_: loss(z * TARGETS[..., None].clamp(1, 2)),
    "one word": lambda z, *_: z[..., 3],
    "in place": overwritten,
    "read under no_grad": peeked,
    "a function with a gradient of its own": lambda z, *_: loss(Reversed.apply(z)),
    "another library's function": lambda z, *_: loss(z) + Squared.apply(z / 3),
}


def both(function, dtype=torch.float32):
    def run(head, x, weight, bias, small, adapter, vector):
        first, second = head(x, weight, bias), head(small, adapter, None)
        return function(first, second, vector) + 0 * sum(y.sum() for y in (small, adapter, vector))

    draw = Draw(dtype, CPU)
    arguments = draw(2, 5, 8), draw(WORDS, 8, scale=0.4), draw(WORDS), draw(2, 5, 2), draw(WORDS, 2), draw(WORDS)
    return partial(run, partial(DeferredLogits.of_linear, tape=LogitsTape())), partial(run, linear), arguments


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", FOLLOWED)
def test_what_is_followed_needs_no_logits(name, dtype):
    with mm.apply_transformers_attention_patch(strict=True):
        compare(*both(FOLLOWED[name], dtype))


@pytest.mark.parametrize("name", WHOLE)
def test_anything_else_is_exact_and_says_so(name, caplog):
    compare(*both(WHOLE[name]))
    assert "needs them whole" in caplog.text
    with mm.apply_transformers_attention_patch(strict=True), pytest.raises(mm.UnsupportedError, match="whole"):
        compare(*both(WHOLE[name]))


@pytest.mark.parametrize("use", [loss, partial(loss, reduction="none"), Squared.apply], ids=["sum", "each", "foreign"])
def test_a_second_derivative_is_refused(use):
    ours, _, arguments = both(lambda z, *_: use(z))
    with pytest.raises(mm.UnsupportedError, match="no second derivative"):
        torch.autograd.grad(ours(*arguments).sum(), arguments[0], create_graph=True)


@pytest.mark.parametrize("seed", range(10))
def test_random_sizes_and_frozen_parts(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(tiles, "TILE_LOGITS", rng.randint(1, 400))
    for dtype in torch.float32, torch.bfloat16, torch.float16:
        x, weight, targets = cases.head(Draw(dtype, CPU), rng.randint(2, 30), 8, rng.randint(2, 60))
        rng.choice([x, weight, x.new_ones(1)]).requires_grad_(False)
        for function in cases.summed, cases.with_entropy:
            compare(partial(function, cases.deferred_linear), partial(function, linear), (x, weight, targets))


def test_bf16_is_as_accurate_as_stock_in_many_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "TILE_LOGITS", 2000)
    monkeypatch.setattr(tiles, "BACKWARD_TOKENS", 20)
    arguments, one = cases.head(Draw(torch.bfloat16, CPU), 600, 32, 500), torch.ones(())
    exact = both_passes(partial(cases.summed, linear), converted(arguments, CPU, torch.float64), one)
    ours, stock = (both_passes(partial(cases.summed, x), arguments, one) for x in (cases.deferred_linear, linear))
    for mine, theirs, truth in list(zip(ours, stock, exact, strict=True))[1:]:
        assert (mine - truth).norm() <= 1.5 * (theirs - truth).norm()
    assert_close(ours[0], stock[0], 1e-6)


@pytest.mark.parametrize(("count", "most"), [(151936, 8192), (50257, 9000), (1000, 300), (1000, 255), (7, 512), (0, 9)])
def test_tiles_of_words_cover_the_vocabulary_and_are_aligned(count, most):
    parts = [range(count)[part] for part in tiles._parts(count, most, 256)]
    assert [word for part in parts for word in part] == list(range(count))
    assert all(len(part) <= most and (most < 256 or part.start % 256 == 0) for part in parts)


class Products(TorchDispatchMode):
    flops = largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            self.flops += args[-2].numel() * args[-1].shape[1]
        self.largest = max([self.largest, *(x.numel() for x in tree_leaves(result) if type(x) is torch.Tensor)])
        return result


@pytest.mark.parametrize(("dtype", "frozen", "products"), [("float32", 0, 3), ("bfloat16", 0, 4), ("bfloat16", 1, 2)])
def test_only_targets_cost_and_no_tensor_is_large(dtype, frozen, products):
    x, weight, targets = cases.head(Draw(getattr(torch, dtype), CPU), 60, 2, WORDS)
    with Products() as counted:
        cases.summed(cases.deferred_linear, x, weight.requires_grad_(not frozen), targets).backward()
    assert counted.flops == products * 40 * 2 * WORDS
    assert counted.largest <= 3 * WORDS


def test_a_second_backward_pass_gives_the_same():
    x, weight, targets = cases.head(Draw(torch.float32, CPU), 20, 8, WORDS)
    total = 3 * cases.summed(cases.deferred_linear, x, weight, targets)
    torch.testing.assert_close(*(torch.autograd.grad(total, [x, weight], retain_graph=True) for _ in range(2)))


def test_autocast_rounds_as_stock_does():
    x, weight, targets = cases.head(Draw(torch.float32, CPU), 20, 8, WORDS)
    with torch.autocast("cpu", torch.bfloat16):
        ours, stock = (functional.cross_entropy(head(x, weight), targets) for head in (cases.deferred_linear, linear))
    assert_close(ours, stock, 1e-6)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_no_targets_give_zeros(reduction):
    x, weight, targets = cases.head(Draw(torch.float32, CPU), 6, 8, WORDS)
    result = cross_entropy(cases.deferred_linear(x, weight), torch.full_like(targets, -100), reduction=reduction)
    assert not any(y.any() for y in (result, *torch.autograd.grad(result.sum(), [x, weight])))


def test_words_that_are_ruled_out_leave_the_entropy_finite():
    x, weight, _ = cases.head(Draw(torch.float32, CPU), 6, 8, WORDS)
    logits = cases.deferred_linear(x, weight) + torch.zeros(WORDS).index_fill_(0, torch.arange(9, WORDS), -torch.inf)
    entropy = tiles.log_probs(logits.formula, torch.arange(6), -100, entropy=True)[1].sum()
    expected = torch.special.entr(linear(x, weight[:9]).softmax(-1)).sum()
    torch.testing.assert_close(*([y, *torch.autograd.grad(y, [x, weight])] for y in (entropy, expected)))


@pytest.mark.parametrize("use", [loss, torch.sum])
@pytest.mark.parametrize("edited", range(3))
def test_an_operand_that_is_edited_before_the_loss_is_refused(edited, use):
    x, weight, scale = operands = torch.ones(2, 5, 8), torch.ones(WORDS, 8), torch.ones(())
    logits = cases.deferred_linear(x, weight) * scale
    operands[edited].mul_(2)
    with pytest.raises(mm.UnsupportedError, match="changed in place"):
        use(logits)


@pytest.mark.parametrize("label", [WORDS, -1])
def test_a_label_outside_the_vocabulary_is_named(label):
    logits = cases.deferred_linear(torch.ones(2, 8), torch.ones(WORDS, 8))
    with pytest.raises(mm.InputError, match=f"label is {label}, but the head has {WORDS} words"):
        cross_entropy(logits, torch.tensor([0, label]))


def test_a_hook_that_would_miss_the_loss_is_refused():
    logits = cases.deferred_linear(torch.ones(2, 8, requires_grad=True), torch.ones(WORDS, 8))
    cross_entropy(logits, torch.tensor([0, 1]))
    with pytest.raises(mm.UnsupportedError, match="would miss"):
        logits.register_hook(print)
