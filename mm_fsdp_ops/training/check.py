"""Tests on the user's own model that a document's results do not depend on how it is packed or sharded."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from mm_fsdp_ops.core.errors import InputError, MMError, UnsupportedError
from mm_fsdp_ops.core.log import warn_once
from mm_fsdp_ops.distributed.agreement import on_every_rank
from mm_fsdp_ops.distributed.randomness import random_state
from mm_fsdp_ops.ops.attention.routing import unrecorded
from mm_fsdp_ops.patches.fusion.swap import has_foreign_forward
from mm_fsdp_ops.patches.transformers.names import is_ours, is_presharded
from mm_fsdp_ops.patches.transformers.own_loss import VANISHED
from mm_fsdp_ops.patches.transformers.structure import is_stock_head, submodels
from mm_fsdp_ops.sequence.shard import SHARD_KEY
from mm_fsdp_ops.training.probes import HIGH, Probes
from mm_fsdp_ops.training.restoring import left_as_found
from mm_fsdp_ops.training.rounding import LOSS_FLOOR, Difference, Noise, relative_errors, rounded_at_random
from mm_fsdp_ops.training.runner import LOSS, Results, Runner

_SUM = "Its loss must be a sum over shift_labels, divided by num_items_in_batch."


class _Untestable(InputError):
    """Nothing is known against the model, but it cannot be tried as it stands."""


def check_model(model: nn.Module) -> None:
    """Raise if the model's results on packed or sharded input differ from those on each document alone.

    Every rank calls this. It runs at most 8 forward passes of at most 144 tokens on the model as it stands: sharded or
    not, wrapped by PEFT, in any dtype. The input is sharded under context parallelism, and otherwise packed and padded.
    Weights, gradients, mode and random state stay as they were.

    A difference counts if several documents have it, and it is well above what rounding does to this model. So a small
    fault may pass in bf16, and one behind weights that are still zero passes in any dtype.

    Args:
        model: Takes `input_ids` and `position_ids` as keywords, and lies on this rank's device.

    Raises:
        UnsupportedError: On every rank, if a result differs, or if the model is refused such a batch for a known cause.
        InputError: On every rank, if the model cannot be run: its weights are missing or differ between the ranks of a
            group, or it fails on a plain batch.
    """
    _Trial(model, with_loss=True).run()


def check_if_possible(model: nn.Module, quietly: bool = False) -> bool:
    """The check that context parallelism runs unasked. Return False, with a warning, if the model cannot be tried."""
    host = next(submodels(model), None)
    name = host and host.config.get_text_config()._attn_implementation
    if host is None or not is_ours(name) or is_presharded(name):
        return True
    # The patch guards a model's own loss with each batch, and the user may never ask for that loss.
    wrapped = model is not host and not hasattr(model, "peft_config")
    unguarded = wrapped or has_foreign_forward(host) or _has_users_hook(model) or _has_users_hook(host)
    try:
        _Trial(model, with_loss=unguarded).run()
    except _Untestable as error:
        if not quietly:
            warn_once(f"The model was not checked for context parallelism. {error} Then call check_model(model).")
        return False
    return True


def _has_users_hook(module: nn.Module) -> bool:
    owners = (str(getattr(getattr(x, "func", x), "__module__", "")) for x in module._forward_hooks.values())
    return any(x.partition(".")[0] not in ("torch", "transformers", "accelerate", "mm_fsdp_ops") for x in owners)


class _Trial(Runner):
    """Decides which batches to run, and judges their results."""

    def run(self) -> None:
        self._require_testable()
        probes = Probes(self.model)
        with _trying(self.model, self.device):
            expected, noise = self._expected(probes)
            self._compare(expected, noise, *self.together(probes.together(probes.low, self.sharded)))
            tries_lone_targets = self.sharded and LOSS in expected
            if probes.high is None and not tries_lone_targets:
                return
            # One pass serves both further tests.
            batch = probes.together(probes.low if probes.high is None else probes.high, self.sharded)
            del batch["labels"]
            actual, local = self.together(batch | (probes.lone_targets() if tries_lone_targets else {}))
            if probes.high is not None:
                self._compare(self._with_high_positions(probes, expected), noise, actual, local, at_high_positions=True)
            if tries_lone_targets:
                self._require_no_mean_of_its_own(float(actual[LOSS]))

    def _with_high_positions(self, probes: Probes, expected: Results) -> Results:
        assert probes.high is not None
        high = self.alone({"input_ids": probes.ids[HIGH], "position_ids": probes.high[HIGH]})
        expected = {name: x for name, x in expected.items() if name != LOSS and name in high}
        for name, x in expected.items():
            x[HIGH] = high[name]
        return expected

    def _require_no_mean_of_its_own(self, loss: float) -> None:
        """A mean over each rank's targets is close to the right loss on an even batch. Here some rank has none."""
        empty, undivided = _on_any_rank(math.isnan(loss)), _on_any_rank(abs(loss) > VANISHED)
        if empty and undivided:
            raise UnsupportedError(
                f"{self.name} is not exact on sharded input: a hook or a wrapper makes its loss a mean over each "
                f"rank's own targets. {_SUM} Change that, or train it without context parallelism."
            )

    def _require_testable(self) -> None:
        def work() -> tuple[None, list[int]]:
            name = self.host and self.host.config.get_text_config()._attn_implementation
            if self.host is not None and not is_ours(name):
                raise UnsupportedError(
                    f"{self.name} runs {name} attention. Apply the patch, then load the model with "
                    "attn_implementation='flash_attention_2'."
                )
            if any(x.is_meta for x in self.model.parameters()) or (self.state and self.device != self.state.device):
                raise _Untestable(f"The weights of {self.name} are not on this rank's device. Load them there first.")
            if not all(map(self.takes, ["input_ids", "position_ids", *[SHARD_KEY] * self.sharded])):
                raise _Untestable(f"{self.name} takes no model keywords. Give its forward input_ids and **kwargs.")
            return None, [self.state.dp_rank if self.state else 0, _checksum(self.model) if self.sharded else 0]

        _, (replicas, checksums) = on_every_rank(work, 2)
        if len(set(zip(replicas, checksums, strict=True))) > len(set(replicas)):
            raise _Untestable("Ranks that share a sequence hold different weights. Seed them alike, or broadcast.")

    def _expected(self, probes: Probes) -> tuple[Results, dict[str, Noise]]:
        """Each document's results alone, and what rounding does to each result."""
        self.model.train()  # Some layers look at the whole batch only in training.
        before = random_state(self.device)
        try:
            expected = self.alone(probes.alone())
        except MMError as error:
            if "strict=False" in str(error):  # The user's own autocast may bring a dtype that a fused kernel takes.
                raise _Untestable(f"{error} Or enter your autocast.") from error
            raise
        except Exception as error:
            raise _Untestable(f"{self.name} fails on a plain batch of input_ids: {error!r}. Fix that first.") from error
        if has_dropout := _on_any_rank(random_state(self.device) != before):  # Dropout would hide any fault.
            for module in self.model.modules():
                module.training = isinstance(module, nn.modules.batchnorm._BatchNorm)
            expected = self.alone(probes.alone())
        if _on_any_rank(not expected or not all(x.isfinite().all() for x in expected.values())):
            raise _Untestable(f"{self.name} gives no finite result for each token. Load or initialise its weights.")
        fine = self._shaken(probes, expected, rough=False)
        if has_dropout and self.host is not None and not is_stock_head(self.host):  # Its own trials take two passes.
            rough = {name: torch.full_like(x, torch.inf) for name, x in fine.items()}
        else:
            rough = self._shaken(probes, expected, rough=True)
        return expected, {name: Noise(fine[name].nan_to_num(0), rough[name].nan_to_num(torch.inf)) for name in expected}

    def _shaken(self, probes: Probes, expected: Results, rough: bool) -> Results:
        with rounded_at_random(self.model, rough):
            shaken = self.alone(probes.alone())
        return {name: relative_errors(shaken[name], x, x).cpu() for name, x in expected.items()}

    def _compare(
        self,
        expected: Results,
        noise: dict[str, Noise],
        actual: Results,
        local: dict[str, Any],
        at_high_positions: bool = False,
    ) -> None:
        for name, wanted in expected.items():
            if name not in actual and self.is_statistic(name):
                continue
            if name not in actual:
                raise UnsupportedError(
                    f"{self.name} gives its {name} for each row, but a packed or sharded row is not one document. "
                    "Return a value for each token, and pool after gather_sequence."
                )
            errors = self.errors_of(actual[name], wanted, local).nan_to_num(torch.inf, torch.inf).cpu()
            difference = _unexplained(name, errors, noise)
            if not _on_any_rank(difference is None):
                assert difference is not None
                raise UnsupportedError(self._message(name, difference, at_high_positions))

    def _message(self, name: str, difference: Difference, at_high_positions: bool) -> str:
        form, way_out = (
            ("sharded", "without context parallelism") if self.sharded else ("packed or padded", "on unpadded rows")
        )
        if name == LOSS:
            cause = _SUM
        elif at_high_positions:
            cause = "This happens only beside high positions, so some layer goes by the highest position that it sees."
        else:
            cause = (
                "Some layer mixes tokens outside attention, looks at the whole row, counts positions for itself, or "
                "does not hand its mask to attention."
            )
        size, explained = difference
        amount = f"by {size:.1e}" if math.isfinite(size) else "by a value that is not finite"
        return (
            f"{self.name} is not exact on {form} input: its {name} differs {amount} from that of each document "
            f"alone, where rounding explains {explained:.1e}. {cause} Change that, or train it {way_out}, with one "
            "document in each row."
        )


def _unexplained(name: str, errors: Tensor, noise: dict[str, Noise]) -> Difference | None:
    if name != LOSS:
        return noise[name].unexplained(errors)
    bound = max(LOSS_FLOOR, *(x.usual_bound for x in noise.values()))
    return Difference(float(errors), bound) if errors > bound else None


def _on_any_rank(condition: bool) -> bool:
    return bool(on_every_rank(lambda: (None, [int(condition)]), 1)[1].any())


def _checksum(model: nn.Module) -> int:
    samples = [x.detach().flatten()[:16].float().cpu() for x in model.parameters() if not isinstance(x, DTensor)]
    return zlib.crc32(torch.cat(samples).numpy().tobytes()) if samples else 0


@contextmanager
def _trying(model: nn.Module, device: torch.device) -> Iterator[None]:
    # A layer may take another path when it records a graph, and that is the path that trains.
    recording = not any(x.is_inference() for x in model.parameters())
    with (
        left_as_found(model, device),
        torch.set_grad_enabled(recording),
        unrecorded(),
        torch.compiler.set_stance("force_eager"),
    ):
        yield
