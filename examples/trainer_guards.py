"""Makes a Trainer stop on every rank, with its last checkpoint whole, if it diverges or cannot save.

Left alone, it logs a made-up loss in place of a NaN and saves on, and it resumes from half of a checkpoint.
"""

from pathlib import Path
from typing import Any

import divergence
import outputs
from transformers import Trainer, TrainerCallback


class StopOnDivergence(TrainerCallback):
    """A step is logged before it is saved, and the logged figures are the same on all ranks."""

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **others: Any) -> None:
        names = {"loss": "loss", "grad_norm": "gradients' norm", "eval_loss": "evaluation loss"}
        divergence.require_finite(state.global_step, {names[key]: logs[key] for key in names if key in logs})


def guard(trainer: Trainer) -> None:
    """The trainer must log every step, and have an evaluation set."""
    folder, save = Path(trainer.args.output_dir), trainer._save_checkpoint
    trainer.args.logging_nan_inf_filter = False
    trainer.add_callback(StopOnDivergence())

    def checked_save(*args: Any, **kwargs: Any) -> None:
        step = trainer.state.global_step
        checkpoint = folder / f"checkpoint-{step}"
        divergence.require_finite(step, {"weights' norm": divergence.weight_norm(trainer.model)})
        trainer.evaluate()  # No loss has yet been taken on the weights of the last update.

        def write() -> None:
            with outputs.writing(checkpoint, "--output-dir"):
                save(*args, **kwargs)

        if not outputs.on_first_rank(checkpoint.exists):  # A run that resumes at its end would write it again.
            with outputs.removed_on_failure(checkpoint):
                outputs.on_every_rank(write)

    trainer._save_checkpoint = checked_save
