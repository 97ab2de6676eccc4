"""Runs verl's SFT trainer on CPU ranks, with a tiny model and chat data that are made here."""

import os
import random
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from ut.ranks import free_port

ROOT = Path(__file__).parents[2]
WORDS = [f"w{number}" for number in range(56)]
SPECIAL_TOKENS = ["<pad>", "<unk>", "<end>", "<system>", "<user>", "<assistant>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}> {{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
STEPS = 3


def write_model_and_data(folder):
    """Write `folder/model`, a random Qwen3, and `folder/chats.parquet`."""
    import pandas
    import tokenizers
    import torch
    import transformers

    vocabulary = {token: number for number, token in enumerate(SPECIAL_TOKENS + WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", unk_token="<unk>", eos_token="<end>", chat_template=CHAT_TEMPLATE
    )
    tokenizer.save_pretrained(folder / "model")

    config = transformers.Qwen3Config(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=8,
        initializer_range=0.2,
        tie_word_embeddings=True,  # Otherwise verl loads on meta, where accelerate 1.11 fails with transformers 5.
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")

    chance = random.Random(0)

    def message(role):
        return {"role": role, "content": " ".join(chance.choices(WORDS, k=chance.randint(3, 14)))}

    chats = [[message("user"), message("assistant")] for _ in range(4 * STEPS)]
    pandas.DataFrame({"messages": chats}).to_parquet(folder / "chats.parquet")


def settings(folder, output):
    """What every engine takes: three steps of four chats and a validation, logged to the console alone."""
    return [
        f"model.path={folder / 'model'}",
        f"data.train_files={folder / 'chats.parquet'}",
        f"data.val_files={folder / 'chats.parquet'}",
        "data.train_batch_size=4",
        "data.num_workers=0",
        "trainer.device=cpu",
        "trainer.logger=[console]",
        "trainer.total_epochs=1",
        "trainer.resume_mode=disable",
        f"trainer.default_local_dir={output}",
        "checkpoint.save_contents=[hf_model]",
    ]


def environment(*external_modules):
    """The variables that put verl on the CPU, offline. verl imports `external_modules` after the platform."""
    return {
        "PYTHONPATH": str(ROOT),
        "VERL_USE_EXTERNAL_MODULES": ",".join(["ut.hosts.verl_on_cpu", *external_modules]),
        "VERL_PLATFORM": "cpu",
        "VERL_ENGINE_DEVICE": "cuda",  # verl's own engines are registered for cuda and npu only.
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "WANDB_MODE": "disabled",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }


def launch(command, arguments, variables, folder, timeout=250):
    """Run a torchrun command from the manual in `folder`, with further arguments, and return what it printed."""
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    script = f'torchrun() {{ exec {shlex.join(torchrun)} "$@"; }}\n{command.strip()} {shlex.join(arguments)}'
    variables = os.environ | variables | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(folder)])}
    process = subprocess.Popen(
        ["bash", "-c", script], cwd=folder, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    try:
        printed, _ = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGTERM)  # torchrun ends its ranks on this signal, but not on SIGKILL.
        printed, _ = process.communicate()
    if process.returncode:
        pytest.fail(f"torchrun ended with {process.returncode}:\n{printed[-8000:]}", pytrace=False)
    return printed


def logged(printed, metric):
    """Each step's value of a metric such as `train/loss` or `train/grad_norm`."""
    return [float(value) for value in re.findall(rf"{metric}:(?:np\.float\d+\()?([-+.\w]+)", printed)]


def saved_weights(output):
    return load_file(output / f"global_step_{STEPS}" / "huggingface" / "model.safetensors")
