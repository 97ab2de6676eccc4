"""A model's packed loss and gradients, against its eager self on each document alone."""

from contextlib import nullcontext
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.functional import cross_entropy

import mm_fsdp_ops as mm
from mm_fsdp_ops.checks.tiny_models import Sample, Subject
from mm_fsdp_ops.distributed.agreement import of_every_rank
from mm_fsdp_ops.emulator import emulate_torch_ops
from mm_fsdp_ops.ops.verification import require
from mm_fsdp_ops.sequence.documents import IGNORED

TOLERANCE = 1e-4
Step = tuple[Tensor, dict[str, Tensor]]


def pretrained(name: str) -> Subject:
    """Reads the config at once, so that a wrong name is bad input and not a failed check."""
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name)
    except Exception as error:  # For a damaged config, the type depends on the damage and on the release.
        cause = str(error).strip().partition("\n")[0]
        raise mm.InputError(f"Cannot load {name}. Pass a hub name or a model's folder as --model. {cause}") from error
    sees = hasattr(config, "vision_config")
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    return Subject(lambda attention: auto.from_pretrained(name, attn_implementation=attention, dtype=torch.float32))


def compare_with_eager(subject: Subject, device: torch.device, emulated: bool, parallel: bool = False) -> float:
    """Return the worst relative error in the loss or a gradient, and raise if it is too large.

    On a CPU the bound is 1e-4, in fp32. Fused kernels elsewhere need bf16, and get three times eager's own bf16 error.
    Our side runs as it is, and then fused. `emulated` runs it with torch's operators behaving as on Ascend.
    """
    eager = subject.load("eager").to(device).eval()
    samples = subject.samples(eager)
    halved = torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu")

    expected, bound = _step(eager, _loss_of_each_alone(eager, samples, device)), TOLERANCE
    if device.type != "cpu":
        with halved:
            loss = _loss_of_each_alone(eager, samples, device)
        bound = max(bound, 3 * _error(_step(eager, loss), expected)[0])
    eager.to("meta")

    ours = subject.load("flash_attention_2").to(device).eval()
    if parallel:
        mm.parallelize_model(ours.train(), activation_checkpointing=True, skip_flash_attn_recompute=True)
    batch = {name: x.to(device) for name, x in mm.pack_samples(samples, ours.config).items()}

    def judged(prefix: str) -> float:
        with emulate_torch_ops() if emulated else nullcontext():
            with halved, mm.record_routes() as routes:
                loss = ours(**mm.shard_batch(batch)).loss
            require(routes, "no attention call went through the patch")
            value, grads = _step(ours, loss)
        if parallel:
            value = torch.tensor(of_every_rank(value.item())).mean()
        error, where = _error((value, grads), expected)
        require(error <= bound, f"{prefix}{where}: error {error:.3g} exceeds {bound:.3g}")
        return error

    as_it_is = judged("")
    mm.fuse_model(ours)
    ours.training = True  # The loss is fused only in training. The layers' dropout stays off.
    return max(as_it_is, judged("after fuse_model, "))


def check_as_it_stands(subject: Subject, device: torch.device, parallel: bool) -> None:
    """Run `check_model`, which also tries padding, high positions and training mode."""
    model = subject.load("flash_attention_2")
    mm.check_model(mm.parallelize_model(model, check=False) if parallel else model.to(device))


def _loss_of_each_alone(model: Any, samples: list[Sample], device: torch.device) -> Tensor:
    sums = []
    for sample in samples:
        inputs = {name: x.to(device) for name, x in sample.items()}
        targets = inputs.pop("labels")[0, 1:]
        if "pixel_values" in inputs:  # With no mask, transformers 4 takes an image's positions for boundaries.
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        sums.append(cross_entropy(model(**inputs, use_cache=False).logits[0, :-1].float(), targets, reduction="sum"))
    return torch.stack(sums).sum() / sum(int((x["labels"][0, 1:] != IGNORED).sum()) for x in samples)


def _step(model: Any, loss: Tensor) -> Step:
    loss.backward()
    grads = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    model.zero_grad()
    return loss.detach().cpu(), {
        name: (x.full_tensor() if isinstance(x, DTensor) else x).cpu() for name, x in grads.items()
    }


def _error(actual: Step, expected: Step) -> tuple[float, str]:
    """The worst error and its place. A gradient that is zero in theory is held to 1% of the largest of all."""
    floor = 1e-2 * max(x.abs().max() for x in expected[1].values())
    errors = {"loss": (actual[0] / expected[0] - 1).abs()}
    for name, grad in expected[1].items():
        errors[name] = (actual[1].get(name, 0) - grad).abs().max() / grad.abs().max().clamp(min=floor)
    return max((float(error.nan_to_num(1e30)), name) for name, error in errors.items())
