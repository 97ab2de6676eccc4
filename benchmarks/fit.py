"""What `mm-fsdp-ops fit` says of two published models, and what it takes to say it. The peaks are dry runs.

python benchmarks/fit.py
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from typing import Any

from targets import Target, conclude
from transformers import LlamaConfig, Qwen3Config

GB, LONGEST = 2**30, 5_500_000
QWEN3_32B = Qwen3Config(
    vocab_size=151936,
    hidden_size=5120,
    intermediate_size=25600,
    num_hidden_layers=64,
    num_attention_heads=64,
    num_key_value_heads=8,
    head_dim=128,
)
LLAMA3_8B = LlamaConfig(vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_key_value_heads=8)


def fit(config: Any, arguments: str) -> tuple[dict[str, Any] | None, float]:
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        began, command = time.perf_counter(), [sys.executable, "-m", "mm_fsdp_ops", "fit", ".", "--json"]
        text = subprocess.run([*command, *arguments.split()], cwd=folder, stdout=subprocess.PIPE, check=False).stdout
    advice = json.loads(text)["recommended"]
    print(arguments, *(advice["lines"][1:4] if advice else ["Nothing fits."]), sep="\n    ", flush=True)
    if advice:
        print("   ", ", ".join(f"{kind} {size / GB:.1f}" for kind, size in advice["peak"].items()), flush=True)
    return advice, time.perf_counter() - began


if __name__ == "__main__":
    targets = []
    for arguments in "--tokens 32768 --ulysses 1 --ring 1", "--tokens 2097152 --ulysses 8 --ring 8", "--tokens 262144":
        advice, seconds = fit(QWEN3_32B, f"--ranks 64 --memory 64 {arguments}")
        spare = 1 - advice["device_bytes"] / (64 * GB) if advice else 0
        targets += [Target(f"Qwen3-32B, {arguments}: to spare", spare, least=0.15)]
        targets += [Target("  seconds", seconds, most=30)]
    targets += [Target("  GB, the most", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20, most=2)]
    advice, seconds = fit(LLAMA3_8B, f"--ranks 8 --memory 80 --tokens {LONGEST}")
    targets += [Target("Llama-3-8B on 8 x 80 GB: million tokens that fit", LONGEST / 1e6 * bool(advice), least=3.7)]
    conclude("CPU", [*targets, Target("  seconds", seconds)])
