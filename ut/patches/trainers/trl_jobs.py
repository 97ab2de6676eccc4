"""Tiny jobs for each of TRL's trainers, which give the same batches in one process and on any mesh."""

import os
import random
import zlib
from typing import NamedTuple

import peft
import tokenizers
import torch
import transformers
from torch.distributed.tensor import DTensor

import mm_fsdp_ops as mm
from ut import models, moe

ROWS = 4
"""In a micro-batch, over all replicas."""
EOS = 1


class Job(NamedTuple):
    trainer: str
    settings: dict = {}  # noqa: RUF012
    family: str = "qwen3"
    lora: bool = False
    fused: bool = False
    streamed: bool = False
    evaluated: int = 8
    two_teachers: bool = False


def tokenizer():
    """The words are the numbers of their tokens."""
    vocabulary = {"<pad>": 0, "<eos>": EOS} | {str(token): token for token in range(2, models.VOCAB)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>", model_input_names=names
    )


def _tokens(generator, longest):
    return [generator.randrange(2, 90) for _ in range(generator.randint(1, longest))]


def dataset(trainer, count, seed):
    import datasets

    generator = random.Random(seed)

    def text(longest):
        return "".join(f" {token}" for token in _tokens(generator, longest))

    rows = []
    for number in range(count):
        row = {"prompt": text(20)}
        if trainer in ("DPO", "Reward"):
            row |= {"chosen": text(12), "rejected": text(12)}
        if trainer == "Reward":
            row["margin"] = number / 10
        if trainer == "KTO":
            row |= {"completion": text(12), "label": number % 3 > 0}
        if trainer == "Distillation":
            row["teacher_id"] = "wide" if number % 4 else "narrow"
        rows.append(row)
    return datasets.Dataset.from_list(rows)


def with_fixed_answers(trainer_class):
    """An answer depends on the prompt, the step and its place in its group, and not on the rank that generates it."""

    class FixedAnswers(trainer_class):
        generated = 0

        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            self.generated += len(prompt_ids)
            group = getattr(self, "num_generations" if self.model.training else "num_generations_eval", 1)
            answers = []
            for row, prompt in enumerate(prompt_ids, self.args.process_index * len(prompt_ids)):
                generator = random.Random(zlib.crc32(repr((prompt, row % group, self.state.global_step)).encode()))
                answers.append(_tokens(generator, 11) + [EOS] * (generator.random() < 0.8))
            return (answers, None, None) if trainer_class.__name__ == "GRPOTrainer" else answers

    return FixedAnswers


def reward(completion_ids, **_):
    return [sum(answer) % 7 / 3 for answer in completion_ids]


def _model(job, implementation, **overrides):
    build = moe.build if "moe" in job.family else models.build
    return build(job.family, implementation, pad_token_id=0, eos_token_id=EOS, **overrides)


def make(job, folder, implementation="flash_attention_2", replicas=1, **changes):
    """The trainer, not yet parallelized."""
    import datasets
    import trl

    os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["TQDM_DISABLE"] = "1"
    options = {"output_dir": folder, "use_cpu": True, "report_to": "none", "disable_tqdm": True, "bf16": False}
    options |= {"per_device_train_batch_size": ROWS // replicas, "per_device_eval_batch_size": ROWS // replicas}
    options |= {"max_steps": 3, "logging_steps": 1, "save_strategy": "no", "dataloader_pin_memory": False}
    options |= {"max_grad_norm": 1e9, "learning_rate": 0.02}  # Clipping, or Adam, would hide a wrong scale.
    options |= job.settings | changes
    config = getattr(trl, f"{job.trainer}Config")(**options)

    model = _model(job, implementation)
    if job.trainer == "Reward":
        model.config.num_labels = 1
        model = transformers.AutoModelForSequenceClassification.from_config(model.config)
    path = f"{folder}/start"  # TRL loads the reference from where the policy came from.
    data = {name: f"{folder}/{name}" for name in ("train_dataset", "eval_dataset")}  # TRL caches beside a dataset.
    with config.main_process_first():
        if not os.path.exists(path):
            model.save_pretrained(path)
            dataset(job.trainer, 24, 0).save_to_disk(data["train_dataset"])
            dataset(job.trainer, job.evaluated, 1).save_to_disk(data["eval_dataset"])
    model.config.name_or_path = path

    given = {"args": config, "processing_class": tokenizer()}
    given |= {name: datasets.load_from_disk(place) for name, place in data.items()}
    if job.streamed:
        given["train_dataset"] = given["train_dataset"].to_iterable_dataset(num_shards=3)
    trainer_class = getattr(trl, f"{job.trainer}Trainer")
    if job.lora:
        torch.manual_seed(1)
        task = "SEQ_CLS" if job.trainer == "Reward" else "CAUSAL_LM"
        targets = ["q_proj", "up_proj"]
        given["peft_config"] = peft.LoraConfig(target_modules=targets, task_type=task, init_lora_weights=False)
    if job.trainer in ("GRPO", "RLOO"):
        given["reward_funcs"] = reward
    if job.trainer == "Distillation":
        sizes = {"wide": 96, "narrow": 24}
        teachers = {name: _model(job, "sdpa", hidden_size=size) for name, size in sizes.items()}
        given["teacher_model"] = teachers if job.two_teachers else teachers["wide"]
    if job.trainer in ("GRPO", "RLOO", "Distillation"):
        trainer_class = with_fixed_answers(trainer_class)
    trainer = trainer_class(model, **given)
    trainer.optimizer_cls_and_kwargs = torch.optim.SGD, {"lr": 0.02, "momentum": 0.5}
    return trainer


def run(job, folder, sizes=None, resume=None, **changes):
    """The weights and all that was logged, in training and in an evaluation. With no sizes, the stock trainer's."""
    replicas = int(os.environ.get("WORLD_SIZE", 1)) // (sizes[0] * sizes[1]) if sizes else 1
    if job.trainer == "KTO":  # It pairs each prompt with another answer of its batch, so both must pair alike.
        trainer = make(job, folder, "flash_attention_2" if sizes else "eager", 2, **changes)
        trainer.args.per_device_train_batch_size = trainer._train_batch_size = ROWS // replicas
        trainer.args.per_device_eval_batch_size = ROWS // replicas
    else:
        trainer = make(job, folder, "flash_attention_2" if sizes else "eager", replicas, **changes)
    if sizes:
        mm.parallelize_trainer(trainer, *sizes)
        if job.fused:
            mm.fuse_model(trainer.model)
    trainer.train(resume)
    trainer.evaluate()
    return trainer, weights_of(trainer.model), logs_of(trainer)


def weights_of(model):
    whole = [weight.full_tensor() if isinstance(weight, DTensor) else weight for weight in model.parameters()]
    return torch.cat([weight.detach().cpu().flatten() for weight in whole]).numpy()


def logs_of(trainer):
    logs = {}
    for row in trainer.state.log_history:
        for name, value in row.items():
            if not any(word in name for word in ("time", "second", "train_loss")):
                logs[f"{name} at step {row['step']}"] = value
    return logs
