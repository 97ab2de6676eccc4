"""Tests that a sample's images or sounds give the same results in a packed or sharded row as they do alone."""

from itertools import islice
from typing import Any

import torch
from torch import Tensor

from mm_fsdp_ops.core.errors import InputError, UnsupportedError
from mm_fsdp_ops.core.log import warn_once
from mm_fsdp_ops.exactness.rounding import Noise, relative_errors, rounded_at_random
from mm_fsdp_ops.exactness.runner import Results, Runner
from mm_fsdp_ops.patches.models.samples import pack_samples
from mm_fsdp_ops.patches.models.trial_media import TOKEN_TYPES, trial_samples
from mm_fsdp_ops.patches.transformers.towers import host_in
from mm_fsdp_ops.sequence.gather import gather_sequence
from mm_fsdp_ops.sequence.plan import plan_sequence

SHARE_THAT_MAY_DIFFER = 0.25
"""Of a sample's tokens. Rounding may send a few to other experts."""


def check_media(runner: Runner) -> None:
    """Every rank calls this. It compares forward passes, on two samples of each kind that can be made up."""
    host = host_in(runner.model)
    if host is None:
        return
    runner.planner = plan_sequence  # The checker's own is for documents of one length.
    with runner.session(training=False), torch.no_grad():
        samples = _made_up(runner, host)
        try:
            expected = [_alone(runner, sample) for sample in samples]
        except InputError:  # The model's towers took the made-up media, but the rest of it does not.
            expected = []
        if runner.on_any_rank(not expected):
            warn_once(f"check_model cannot make up an image or a sound for {runner.name}, and has tried only text.")
            return
        with rounded_at_random(runner.model, rough=False):
            shaken = [_alone(runner, sample) for sample in samples]
        actual, local = runner.run(pack_samples(samples, host.config), together=True)

        lengths, fault = [sample["input_ids"].numel() for sample in samples], None
        for name in sorted(actual.keys() & expected[0].keys()):
            parts = gather_sequence(actual[name], local).split(lengths, 1)
            for together, alone, noisy in zip(parts, expected, shaken, strict=True):
                noise = relative_errors(noisy[name], alone[name], alone[name]).cpu()
                errors = relative_errors(together, alone[name], alone[name]).nan_to_num(torch.inf).cpu()
                size, bound = errors.quantile(1 - SHARE_THAT_MAY_DIFFER), Noise(noise, noise).usual_bound
                if not size <= bound:
                    fault = f"its {name} differs by {size:.1e}, where rounding explains {bound:.1e}"
        faults = runner.of_every_rank(fault)
    if all(faults):  # Each rank has measured its own noise.
        raise UnsupportedError(
            f"{runner.name} is not exact on packed or sharded images or audio: {faults[0]}. Some code of its own reads "
            "the media beside the tower. Train it without context parallelism, on rows that the processor has padded."
        )


def _made_up(runner: Runner, host: Any) -> list[dict[str, Tensor]]:
    """This runs inside a pass on text, where FSDP2 has gathered the towers' weights."""
    samples: list[dict[str, Tensor]] = []

    def make_up(*_: Any) -> None:
        torch.default_generator.manual_seed(0)
        for kind in TOKEN_TYPES:
            for size in 1, 2:
                samples.extend(islice(trial_samples(host, kind, size), 1))

    with host.register_forward_pre_hook(make_up):
        runner.run({"input_ids": torch.ones(1, 2, dtype=torch.long)})
    return samples


def _alone(runner: Runner, sample: dict[str, Tensor]) -> Results:
    return runner.run(sample | {"attention_mask": torch.ones_like(sample["input_ids"])})[0]
