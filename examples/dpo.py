"""Direct preference optimisation on packed pairs, on a ring, with no logits.

torchrun --nproc-per-node 2 examples/dpo.py --ring 2

The pairs are made up: a sentence's own ending is preferred to the same tokens in another order.
"""

import argparse

import corpus
import torch
import torch.distributed as dist
from launch import errors_in_one_line, positive
from training import load, tokenizer_of
from transformers import AutoModelForCausalLM

import mm_fsdp_ops as mm

PROMPT, ANSWER, BETA = 12, 20, 0.1


def samples_of(ids: torch.Tensor) -> list[dict[str, torch.Tensor]]:
    """The chosen document, and then the rejected one. Only the answers have labels."""
    prompt, answer = ids[:PROMPT], ids[PROMPT : PROMPT + ANSWER]
    return [
        {"input_ids": torch.cat([prompt, x]), "labels": torch.cat([torch.full_like(prompt, -100), x])}
        for x in (answer, answer.flip(0))
    ]


def scores(model: torch.nn.Module, local: dict, lengths: list[int]) -> torch.Tensor:
    """`[pairs, 2]`: each answer's log-probability, the same on every rank of the ring."""
    log_probs = mm.gather_sequence(mm.token_log_probs(model, local).log_probs, local)[0]
    return torch.stack([x.sum() for x in log_probs.split(lengths)]).view(-1, 2)


def main(options: argparse.Namespace) -> None:
    mm.apply_transformers_attention_patch()
    state = mm.init_parallel_state(ring_size=options.ring)
    dtype = None if state.device.type == "cpu" else torch.bfloat16
    policy, reference = (load(options.model, AutoModelForCausalLM, param_dtype=dtype) for _ in range(2))
    for model in policy, reference:
        mm.fuse_model(model.eval())  # In eval mode, no dropout sets them apart.
    optimizer = torch.optim.AdamW(policy.parameters(), options.lr)
    texts = tokenizer_of(options.model)(corpus.read_documents(None), verbose=False)["input_ids"]
    pairs = [samples_of(torch.tensor(ids)) for ids in texts if len(ids) > PROMPT + 1]
    for step in range(options.steps):
        first = (step * state.dp_size + state.dp_rank) * options.pairs
        samples = [x for number in range(first, first + options.pairs) for x in pairs[number % len(pairs)]]
        local = mm.shard_batch(mm.pack_samples(samples, policy.config))
        lengths = [len(x["input_ids"]) for x in samples]
        with torch.no_grad():
            before = scores(reference, local, lengths)
        chosen, rejected = (scores(policy, local, lengths) - before).unbind(1)
        loss = -torch.nn.functional.logsigmoid(BETA * (chosen - rejected)).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(mean := loss.detach() / dist.get_world_size())
        if dist.get_rank() == 0:
            print(f"step {step + 1}  loss {mean:.6f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--ring", type=positive, default=1)
    parser.add_argument("--steps", type=positive, default=8)
    parser.add_argument("--pairs", type=positive, default=4, help="in a step, for each replica (%(default)s)")
    parser.add_argument("--lr", type=float, default=1e-5)
    with errors_in_one_line():
        main(parser.parse_args())
