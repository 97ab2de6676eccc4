"""Fine-tune a causal language model on packed text with FSDP2. Run it directly, or under torchrun."""

import argparse
import zlib
from pathlib import Path

import corpus
import torch
import training
from launch import common_options, launch, positive
from transformers import AutoModelForCausalLM

import mm_fsdp_ops as mm

HELD_OUT_BATCHES = 4


def main(options: argparse.Namespace) -> None:
    texts = corpus.read_documents(options.data, options.field, options.as_text)
    if options.tokens < 2:
        raise mm.InputError("--tokens is 1, which leaves nothing to predict. Pass at least 2.")
    state = training.start(options)
    if options.rows % state.dp_size:
        raise mm.InputError(f"--rows is {options.rows}. Pass a multiple of the {state.dp_size} data-parallel replicas.")
    with training.loading(options.model):
        model = AutoModelForCausalLM.from_pretrained(
            options.model, attn_implementation="flash_attention_2", dtype=torch.float32
        )
    tokenizer = training.tokenizer_of(options.model)
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    documents = [ids + end for ids in tokenizer(texts, verbose=False)["input_ids"]]
    rows = corpus.pack(documents, options.tokens, options.seed)
    if (highest := int(rows[:, 0].max())) >= (size := model.get_input_embeddings().num_embeddings):
        raise mm.InputError(f"The tokenizer gives token {highest}, but the model has {size} embeddings. Resize them.")

    def batch_at(step: int, rows: torch.Tensor = rows) -> dict[str, torch.Tensor]:
        chosen = torch.arange(step * options.rows, (step + 1) * options.rows) % len(rows)
        return corpus.batch_of(rows[chosen[state.dp_rank :: state.dp_size]])

    held_out = []
    if unseen := corpus.unseen(documents, options.steps * options.rows * options.tokens, options.seed):
        unseen_rows = corpus.pack(unseen, options.tokens, options.seed)
        held_out = [batch_at(step, unseen_rows) for step in range(HELD_OUT_BATCHES)]
    job = {"model": options.model, "tokens": options.tokens, "rows": options.rows}
    job["data_checksum"] = zlib.crc32(rows.numpy())
    training.train(model, batch_at, state, options, job, tokenizer, held_out)


if __name__ == "__main__":
    parser = common_options(__doc__, steps=20, rate=1e-4)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a hub name or a folder (%(default)s)")
    parser.add_argument("--data", type=Path, metavar="FILE", help="text or JSONL (Python's own help topics)")
    parser.add_argument("--field", default="text", help="the JSONL field that holds the text (%(default)s)")
    parser.add_argument("--as-text", action="store_true", help="read --data as text, whatever it looks like")
    parser.add_argument("--tokens", type=positive, default=192, help="tokens in a row (%(default)s)")
    parser.add_argument("--rows", type=positive, default=2, help="rows in a step, over all replicas (%(default)s)")
    launch(main, parser.parse_args())
