"""Tests on the user's own model that a document's results do not depend on how it is packed or sharded."""

from __future__ import annotations

import functools
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from mm_fsdp_ops.core.errors import InputError, MMError, UnsupportedError
from mm_fsdp_ops.distributed.agreement import of_every_rank
from mm_fsdp_ops.distributed.randomness import random_state
from mm_fsdp_ops.exactness import losses
from mm_fsdp_ops.exactness.outputs import REMEDY, Layout, Sighting, class_name, results_in
from mm_fsdp_ops.exactness.probes import DOCUMENTS, HIGH, LENGTH, Probes
from mm_fsdp_ops.exactness.rounding import LOSS_FLOOR, Difference, Noise, relative_errors, rounded_at_random
from mm_fsdp_ops.exactness.runner import GRADIENT, LOSS, Results, Runner, takes_keyword
from mm_fsdp_ops.exactness.verdict import Batches, Verdict
from mm_fsdp_ops.patches.transformers.loss import UNSHIFTED, OwnLoss, current_targets, loss_and_logits, with_loss
from mm_fsdp_ops.sequence.documents import IGNORED
from mm_fsdp_ops.sequence.gather import gather_sequence
from mm_fsdp_ops.sequence.record import RECORD_KEY
from mm_fsdp_ops.sequence.scope import Scope

DIVISOR = float(DOCUMENTS * LENGTH)
_MAKE_IT_A_SUM = "Make it a sum over the tokens whose shift_labels is not -100, divided by num_items_in_batch."


class Checker:
    """Makes at most eight passes on a model that is exact, and two more to narrow down a fault."""

    def __init__(self, runner: Runner, on_all_ranks: bool, with_loss: bool, has_outer_code: bool) -> None:
        """`has_outer_code` says that a wrapper, a hook or an instance's forward may change the loss."""
        self._runner, self._model, self._name = runner, runner.model, runner.name
        self._on_all_ranks, self._with_loss, self._has_outer_code = on_all_ranks, with_loss, has_outer_code
        self._verdict = Verdict()
        self._sightings: dict[tuple[str, str], list[Sighting]] = defaultdict(list)
        self._noise: dict[str, Noise] = {}

    def verdict(self, training: bool, with_layers: bool) -> Verdict:
        """Without `with_layers`, it only finds out what kind of loss and outputs the head has."""
        try:
            self._require_runnable()
            with torch.device("cpu"):
                self._probes = Probes(self._model)
            with self._runner.session():
                for module in self._model.modules():
                    module.training = training
                before = random_state(self._runner.device)
                self._examine_loss()
                if self._on_any_rank(random_state(self._runner.device) != before):  # Dropout would hide any fault.
                    self._turn_dropout_off(training)
                if with_layers:
                    self._compare_layers()
                else:
                    self._alone(self._probes.alone())  # A second shape, to tell the outputs apart.
        except MMError as error:
            self._verdict.untested = type(error)(str(error))  # Without the traceback, which holds activations.
        self._verdict.pools = {key: Layout.of(seen) is Layout.ROWS for key, seen in self._sightings.items()}
        return self._verdict

    def _require_runnable(self) -> None:
        state, needed = self._runner.state, ["input_ids", "position_ids"]
        is_elsewhere = state is not None and self._runner.device != state.device
        if self._on_any_rank(is_elsewhere or any(weight.is_meta for weight in self._model.parameters())):
            raise InputError(f"The weights of {self._name} are not on this rank's device. Load them there first.")
        if not all(takes_keyword(self._model, name) for name in needed + ([RECORD_KEY] if state else [])):
            raise InputError(f"{self._name} takes no model keywords. Give its forward input_ids and **kwargs.")

    def _turn_dropout_off(self, training: bool) -> None:
        for module in self._model.modules():
            module.training = module.training and isinstance(module, nn.modules.batchnorm._BatchNorm)
        if self._with_loss and not losses.uses_loss_function(self._runner.host):  # Its loss may depend on its mode.
            self._runner.host.training = training

    # The loss.

    def _examine_loss(self) -> None:
        """A right loss vanishes under a huge divisor, and also if `shift_labels` has no targets."""
        verdict, batch = self._verdict, self._probes.for_the_loss()
        results = self._alone(batch, losses.HUGE_DIVISOR, self._classifying_loss, balancing=self._with_loss)
        is_a_sum = LOSS not in results or losses.has_vanished(results[LOSS])

        # On rows that are not cut, outer code may shift `labels` for itself, as they cross no boundary.
        must_read_targets = self._has_outer_code and self._runner.state is not None
        if LOSS in results and (must_read_targets or OwnLoss.SUM in verdict.own_losses.values()):
            batch["shift_labels"] = torch.full_like(batch["labels"], IGNORED)
            if self._runner.host.loss_type in UNSHIFTED:
                batch["labels"] = batch["shift_labels"]
            results = self._alone(batch, 1.0, self._requiring_no_loss, balancing=True)
            is_a_sum = is_a_sum and (not must_read_targets or not results[LOSS].nan_to_num())

        if None in verdict.own_losses.values():  # Each batch with labels will judge such a head.
            self._with_loss = False
        elif not is_a_sum:
            self._runner.differentiates_loss = False  # Or its fault would be taken for one of the layers.
            verdict.outer_loss_fault = (
                f"{self._name} is not exact on this batch: its loss differs from a sum over targets. A wrapper, a hook "
                "or an instance's forward makes it, or a term in it, a mean over each rank's own targets or tokens, "
                f"which would count once for each micro-batch. {_MAKE_IT_A_SUM}"
            )

    @contextmanager
    def _classifying_loss(self, model: Any, scope: Scope) -> Iterator[None]:
        def classify(output: Any) -> Any:
            targets, (loss, logits) = current_targets(), loss_and_logits(output)
            if targets is None or loss is None:
                return output
            self._verdict.outer_loss_is_extra_term = True
            if targets.were_changed():
                kind = None
            elif targets.came_from_function(loss):
                return output
            else:
                kind = losses.kind_of(loss, logits, targets, leaves)
            self._verdict.own_losses[class_name(model)] = kind
            if logits is not None and kind in (OwnLoss.CROSS_ENTROPY, OwnLoss.CROSS_ENTROPY_CALL):
                return with_loss(output, targets.exact_loss(logits))
            return output

        scope.own_loss = OwnLoss.UNKNOWN
        scope.after_forward += [functools.partial(self._note_shapes, model, scope), classify]
        with losses.logits_cut_off(model) as leaves:
            yield

    @contextmanager
    def _requiring_no_loss(self, model: Any, scope: Scope) -> Iterator[None]:
        def require_zero(output: Any) -> Any:
            loss, _ = loss_and_logits(output)
            if loss is not None and loss.nan_to_num() != 0:
                self._verdict.own_losses[class_name(model)] = None
            return output

        with self._as_in_training(model, scope):
            if scope.own_loss is OwnLoss.SUM:
                scope.after_forward.append(require_zero)
            elif self._verdict.own_losses.get(class_name(model), True) is None:
                scope.own_loss = OwnLoss.UNKNOWN  # So that it is not refused here.
            yield

    @contextmanager
    def _as_in_training(self, model: Any, scope: Scope) -> Iterator[None]:
        scope.own_loss = self._verdict.own_losses.get(class_name(model))
        if not scope.is_sharded and scope.boundaries.positions is None:
            scope.after_forward.append(functools.partial(self._note_shapes, model, scope))
        yield

    def _note_shapes(self, model: Any, scope: Scope, output: Any) -> Any:
        shape = scope.innermost.shape if scope.innermost else None
        for name, result in results_in(output).items() if shape else ():
            self._sightings[class_name(model), name].append((shape or (), tuple(result.shape)))
        return output

    # The layers.

    def _compare_layers(self) -> None:
        probes, faults = self._probes, self._verdict.faults
        sharded = self._runner.state is not None
        if sharded:
            self._require_same_weights()
        expected = self._expected_with_noise()

        # Each round tries the form that is hardest on a model. If that fails, a plain one shows whether all do.
        rounds = [(expected, probes.low, Batches.WITH_PADDING, {"padded": True, "offsets": True})]
        if probes.high is None:
            rounds.append((expected, probes.low, Batches.WITHOUT_OFFSETS, {}))
        else:
            rounds.append((self._with_high_positions(expected), probes.high, Batches.WITHOUT_OFFSETS, {}))
        for wanted, positions, batches, form in rounds[: 1 if sharded and probes.high is None else 2]:
            fault = self._fault(wanted, probes.together(positions, **{} if sharded else form), positions is probes.high)
            if fault and not sharded:
                on_all = self._fault(wanted, probes.together(positions, offsets=True), positions is probes.high)
                if not on_all:
                    faults[batches] = fault
                fault = on_all
            if fault:
                faults[Batches.ALL] = fault
                return

    def _require_same_weights(self) -> None:
        assert self._runner.state is not None
        whole = [weight for weight in self._model.parameters() if not isinstance(weight, DTensor)]
        samples = [weight.detach().flatten()[:16].tolist() for weight in whole]
        seen = set(of_every_rank((self._runner.state.dp_rank, zlib.crc32(repr(samples).encode()))))
        if len(seen) > self._runner.state.dp_size:
            raise InputError("Ranks that share a sequence hold different weights. Seed them alike, or broadcast.")

    def _expected_with_noise(self) -> Results:
        """Each document's results alone. This also measures what rounding does to each of them."""
        expected = self._alone(self._probes.alone(), backward=True)
        if LOSS in expected and GRADIENT in expected and not expected[GRADIENT][1:].any():
            del expected[LOSS], expected[GRADIENT]  # This loss reads one row, so this batch is no measure for it.
        if self._on_any_rank(GRADIENT not in expected or not expected[GRADIENT].isfinite().all()):
            expected.pop(GRADIENT, None)  # In fp16 it may overflow.
        if self._on_any_rank(not expected or not all(result.isfinite().all() for result in expected.values())):
            raise InputError(f"{self._name} gives no finite result for each token. Load or initialise its weights.")
        with rounded_at_random(self._model, rough=False):
            fine = self._alone(self._probes.alone(), backward=GRADIENT in expected)
        with rounded_at_random(self._model, rough=True):
            rough = self._alone(self._probes.alone(), backward=GRADIENT in expected)
        for name, wanted in expected.items():
            fine_errors, rough_errors = (
                relative_errors(shaken[name], wanted, wanted).cpu() for shaken in (fine, rough)
            )
            self._noise[name] = Noise(fine_errors.nan_to_num(0), rough_errors.nan_to_num(torch.inf))
        return expected

    def _with_high_positions(self, expected: Results) -> Results:
        high = self._alone(self._probes.high_alone())
        wanted = {name: result.clone() for name, result in expected.items() if name != LOSS and name in high}
        for name, result in wanted.items():
            result[HIGH] = high[name]
        return wanted

    def _fault(self, expected: Results, batch: dict[str, Tensor], at_high_positions: bool) -> str | None:
        """The message for the first result that differs. A loss that differs goes straight into the verdict."""
        try:
            actual, local = self._runner.run(
                self._labelled(batch), DIVISOR, self._as_in_training, together=True, backward=GRADIENT in expected
            )
        except UnsupportedError as error:  # The patch knows the cause.
            return str(error)
        except Exception as error:
            raise InputError(f"{self._name} fails on a tiny packed batch: {error!r}. Fix that first.") from error

        for name in sorted(expected, key=lambda name: (name == GRADIENT, name == LOSS)):  # Causes before effects.
            if name not in actual:
                return (
                    f"{self._name} gives its {name} for each row, but a packed or sharded row is not one document, so "
                    f"it has no use for one result for each row. Instead, {REMEDY}"
                )
            difference = self._difference(name, actual[name], expected[name], local)
            if self._on_any_rank(difference is None):
                continue
            assert difference is not None
            message = self._message(name, difference, at_high_positions)
            if name != LOSS:
                return message
            self._verdict.outer_loss_survives_packing = False
            self._verdict.outer_loss_fault = self._verdict.outer_loss_fault or message
            break
        return None

    def _difference(self, name: str, actual: Tensor, wanted: Tensor, local: dict[str, Any]) -> Difference | None:
        """The same on every rank, up to its own measure of the noise."""
        record = local[RECORD_KEY]
        if wanted.shape[1] != LENGTH:
            errors = relative_errors(actual, wanted, wanted)
        elif record.shard is None:
            real = actual.flatten(0, 1)[torch.from_numpy(record.documents.kept).to(actual.device)]
            errors = relative_errors(real.view(wanted.shape), wanted, wanted)
        else:
            mine = torch.from_numpy(record.shard.own_tokens).to(actual.device)
            errors = gather_sequence(relative_errors(actual, wanted.flatten(0, 1)[None, mine], wanted), local)
        errors = errors.reshape(wanted.shape[:2]).nan_to_num(torch.inf, torch.inf).cpu()
        if name != LOSS:
            return self._noise[name].unexplained(errors)
        bound = max(LOSS_FLOOR, *(noise.usual_bound for each, noise in self._noise.items() if each != GRADIENT))
        return Difference(float(errors), bound) if errors > bound else None

    def _message(self, name: str, difference: Difference, at_high_positions: bool) -> str:
        form, way_out = "packed or padded", "on unpadded rows"
        if self._runner.state is not None:
            form, way_out = "sharded", "without context parallelism"
        if name == LOSS:
            cause = f"{_MAKE_IT_A_SUM} Or train it"
        elif name == GRADIENT:
            cause = "The backward pass of some layer, or of the loss, mixes tokens. Change that, or train it"
        elif at_high_positions:
            cause = (
                "This shows only beside high positions or without offsets, so some layer goes by the highest position "
                "that it sees, or needs cu_seq_lens_q. Change that, or train it"
            )
        else:
            cause = (
                "Some layer mixes tokens outside attention, looks at the whole row, counts positions for itself, or "
                "does not hand its mask to attention. Change that, or train it"
            )
        amount = f"by {difference.size:.1e}" if math.isfinite(difference.size) else "by a value that is not finite"
        return (
            f"{self._name} is not exact on {form} input: its {name} differs {amount} from that of each document "
            f"alone, where rounding explains {difference.explained:.1e}. {cause} {way_out}, with one document in each "
            "row."
        )

    # Passes and ranks.

    def _alone(self, batch: dict[str, Tensor], divisor: float = DIVISOR, observer: Any = None, **how: bool) -> Results:
        """The results on rows that hold one document each."""
        try:
            results, _ = self._runner.run(self._labelled(batch), divisor, observer or self._as_in_training, **how)
        except MMError:
            raise
        except Exception as error:
            raise InputError(f"{self._name} fails on a plain batch of input_ids: {error!r}. Fix that first.") from error
        return {name: result[:DOCUMENTS].clone() for name, result in results.items()}

    def _labelled(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return batch if self._with_loss else {name: value for name, value in batch.items() if "labels" not in name}

    def _on_any_rank(self, condition: bool) -> bool:
        return any(of_every_rank(bool(condition))) if self._on_all_ranks else bool(condition)
