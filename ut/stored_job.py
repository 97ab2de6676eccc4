"""The job whose files ut/stored/ keeps, as a release wrote them. It uses only names that the release has.

To add a release: with its checkout first on PYTHONPATH, run `torchrun --nproc-per-node 2 ut/stored_job.py FOLDER`.
"""

import json
import sys
import types
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import mm_fsdp_ops as mm

DATA = [{"input_ids": [(3 * n + token) % 8 for token in range(2 + 5 * n % 7)]} for n in range(40)]
TRAINER_ARGUMENTS = types.SimpleNamespace(gradient_accumulation_steps=2)
SAVED_AFTER, LAST_STEP = 2, 5


def sampler(dp_rank=0):
    return mm.PackingSampler([len(x["input_ids"]) for x in DATA], 16, dp_rank=dp_rank, dp_size=2, seed=3)


def train(folder):
    """From the checkpoint in `folder`, or else from the start, saving one. Returns the losses after that step."""
    mm.apply_transformers_attention_patch()
    state = mm.init_parallel_state(device_type="cpu")
    sizes = {"vocab_size": 8, "hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "head_dim": 8}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, initializer_range=0.3)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="flash_attention_2")
    optimizer = torch.optim.AdamW(mm.parallelize_model(model).parameters(), lr=0.05)
    extra = {"packs": sampler(state.dp_rank), "scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)}
    step, losses = mm.load_checkpoint(folder, model, optimizer, extra=extra), []
    for indices in extra["packs"]:
        loss = model(**mm.shard_batch(mm.pack_samples([DATA[x] for x in indices], config))).loss
        loss.backward()
        optimizer.step()
        extra["scheduler"].step()
        optimizer.zero_grad()
        step += 1
        if step == SAVED_AFTER:
            mm.save_checkpoint(folder, step, model, optimizer, extra=extra)
        if step > SAVED_AFTER:
            losses.append(loss.item())
        if step == LAST_STEP:
            return losses


if __name__ == "__main__":
    from mm_fsdp_ops.patches.trainers import trainer_packs

    losses = train(sys.argv[1])
    if dist.get_rank() == 0:
        Path(sys.argv[1], "losses.json").write_text(json.dumps(losses) + "\n")
        trainer_packs.save_order(sys.argv[1], sampler(), TRAINER_ARGUMENTS)
    mm.destroy_parallel_state()
