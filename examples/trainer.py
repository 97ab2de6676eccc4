"""An ordinary Trainer script, with the three lines that give it packing and a ring marked by `# +`.

torchrun --nproc-per-node 2 examples/trainer.py --ring 2 --output-dir out

Run it again after a kill, and it resumes. `guard` is optional: it stops a run that diverges or cannot save.
"""

import argparse
from pathlib import Path

import corpus
import torch
from launch import errors_in_one_line
from outputs import try_folder
from trainer_guards import guard
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorWithFlattening, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import mm_fsdp_ops as mm  # +

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output-dir", required=True)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--ring", type=int, default=1)
parser.add_argument("--ulysses", type=int, default=1)
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--lr", type=float, default=5e-5)
options = parser.parse_args()
if not options.lr >= 0:
    parser.error(f"--lr is {options.lr}. Pass a rate of at least 0.")

mm.apply_transformers_attention_patch()  # +
model = AutoModelForCausalLM.from_pretrained(
    options.model, attn_implementation="flash_attention_2", dtype=torch.float32
)
tokenizer = AutoTokenizer.from_pretrained(options.model)
texts = tokenizer(corpus.read_documents(None), truncation=True, max_length=128)["input_ids"]
data = [{"input_ids": ids} for ids in texts]

on_cpu = not torch.accelerator.is_available()
arguments = TrainingArguments(
    options.output_dir,
    max_steps=options.steps,
    learning_rate=options.lr,
    per_device_train_batch_size=4,
    per_device_eval_batch_size=4,
    logging_steps=1,
    save_steps=4,
    save_total_limit=2,
    use_cpu=on_cpu,
    bf16=not on_cpu,
    report_to="none",
)
with errors_in_one_line():
    try_folder(Path(options.output_dir), "--output-dir")
    trainer = Trainer(model, arguments, DataCollatorWithFlattening(), train_dataset=data[8:], eval_dataset=data[:8])
    mm.parallelize_trainer(trainer, ulysses_size=options.ulysses, ring_size=options.ring)  # +
    guard(trainer)
    trainer.train(get_last_checkpoint(options.output_dir))
    loss = trainer.evaluate()["eval_loss"]
if trainer.is_world_process_zero():
    print(f"evaluation loss {loss:.4f}")
