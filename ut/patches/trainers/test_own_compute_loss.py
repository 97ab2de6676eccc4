"""A subclass's `compute_loss` is served if it gives the stock loss, and is refused before the weights change."""

import pytest
import torch
from transformers import Trainer

import mm_fsdp_ops as mm
from ut.patches.trainers.test_trainer import _trainer, run_ranks


def _calls_the_stock_method(self, model, inputs, **options):
    return super(self.own_class, self).compute_loss(model, inputs, **options)


def _calls_the_model(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    loss = model(**inputs, num_items_in_batch=num_items_in_batch).loss
    return loss * self.args.world_size if self.args.average_tokens_across_devices else loss


def _scales_in_place(self, model, inputs, **options):
    return Trainer.compute_loss(self, model, inputs, **options).mul_(1.0001)


def _warms_a_term_up(self, model, inputs, num_items_in_batch):
    loss, outputs = Trainer.compute_loss(self, model, inputs, True, num_items_in_batch)
    return loss + self.state.global_step * outputs.logits.square().mean()


def _scales_the_gradient_alone(self, model, inputs, **options):
    loss = Trainer.compute_loss(self, model, inputs, **options)
    return 2 * loss - loss.detach()


def _drops_the_divisor(self, model, inputs, **options):
    return Trainer.compute_loss(self, model, inputs)


def _forgets_the_other_ranks(self, model, inputs, num_items_in_batch):
    return model(**inputs, num_items_in_batch=num_items_in_batch).loss


def _takes_the_labels(self, model, inputs, **options):
    labels = inputs.pop("labels")
    return torch.nn.functional.cross_entropy(model(**inputs).logits[0, :-1], labels[0, 1:])


def _changes_a_first_token(self, model, inputs, **options):
    inputs["input_ids"][:, 0] += 1
    return Trainer.compute_loss(self, model, inputs, **options)


def _reads_another_key(self, model, inputs, **options):
    return inputs["chosen"]


REFUSED = {
    _scales_in_place: "where the stock loss is",
    _warms_a_term_up: "has a term",
    _scales_the_gradient_alone: "has 2 times",
    _drops_the_divisor: "does not pass num_items_in_batch",
    _forgets_the_other_ranks: "where the stock loss is",
    _takes_the_labels: "does not pass labels",
    _changes_a_first_token: "its own input_ids",
    _reads_another_key: "fails on a batch",
}


def _on_a_ring(kind, folder, compute_loss):
    trainer = _trainer(kind, folder, stock=False, max_steps=2, save_strategy="no")
    if compute_loss is not None:
        trainer.__class__ = trainer.own_class = type("Own", (type(trainer),), {"compute_loss": compute_loss})
    return mm.parallelize_trainer(trainer, ring_size=2)


def _weights(trainer):
    return torch.cat([weight.detach().flatten() for weight in trainer.model.parameters()])


def _served(kind, folder, methods):
    mm.apply_transformers_attention_patch()
    results = []
    for method in None, *methods:
        trainer = _on_a_ring(kind, folder, method)
        results.append((trainer.train().training_loss, trainer.evaluate()["eval_loss"], _weights(trainer)))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "methods"), [("packed", [_calls_the_stock_method, _calls_the_model]), ("trl", [_calls_the_stock_method])]
)
def test_the_stock_loss_is_served_however_it_is_written(tmp_path, kind, methods):
    if kind == "trl":
        pytest.importorskip("trl.trainer.sft_trainer")
    run_ranks(2, _served, kind, tmp_path, methods)


def _refused(folder):
    mm.apply_transformers_attention_patch()
    for method, finding in REFUSED.items():
        trainer = _on_a_ring("packed", folder, method)
        before = _weights(trainer)
        with pytest.raises(mm.UnsupportedError, match=f"Own's own compute_loss.*{finding}"):
            trainer.train()
        assert torch.equal(_weights(trainer), before)

    trainer = _on_a_ring("packed", folder, None)
    trainer.compute_loss_func = lambda *_, **__: 0
    with pytest.raises(mm.UnsupportedError, match="compute_loss_func"):
        trainer.train()


@pytest.mark.slow
def test_any_other_loss_is_refused_on_every_rank(tmp_path):
    run_ranks(2, _refused, tmp_path)
