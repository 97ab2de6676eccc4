"""Runs the command lines of LLaMA-Factory and ms-swift on a tiny model, and reads back what they have written.

The tools take far longer to import than to train. So one process imports a tool, and forks each job's ranks.
"""

import importlib
import json
import multiprocessing
import os
import random
import re
import runpy
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

import pytest

from ut.ranks import free_port

ROOT = Path(__file__).parents[2]
GUIDE = ROOT / "docs/guides/llama-factory-and-ms-swift.md"
TOLERANCE = 1e-5
CHAT = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


class Job(NamedTuple):
    name: str
    arguments: tuple[str, ...]
    """The tool's own."""
    run_options: str | None = None
    """Of `mm-fsdp-ops run`. None runs the stock tool."""
    ranks: int = 1


def make_model_and_data(folder):
    import tokenizers
    import torch
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=CHAT
    )
    tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
    tokenizer.save_pretrained(folder / "model")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen3Config(
        vocab_size=len(tokenizer), num_hidden_layers=2, head_dim=8, initializer_range=0.1, **sizes
    )
    transformers.Qwen3ForCausalLM(config).save_pretrained(folder / "model")

    generator = random.Random(0)

    def text():
        return " ".join(generator.choices("abcd", k=generator.randint(2, 20)))

    for name, count in ("train", 12), ("eval", 5):  # No number of ranks divides the evaluation's batches.
        rows = [{"instruction": text(), "input": "", "output": text()} for _ in range(count)]
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))


def _environment(packages):
    offline = dict.fromkeys(["HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "USE_HF"], "1")
    local = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    caches = {"HF_HOME": "cache", "MODELSCOPE_CACHE": "cache"}
    paths = {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(packages)]),
        "PATH": os.pathsep.join(["bin", sysconfig.get_path("scripts"), os.environ["PATH"]]),
    }
    return os.environ | offline | local | caches | paths | {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


def _call(command, folder, packages):
    """`packages` is a folder to put in front of the venv's."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=folder, env=_environment(packages), start_new_session=True, **pipes) as process:
        try:
            printed, _ = process.communicate(timeout=440)
        except BaseException:
            os.killpg(process.pid, signal.SIGTERM)
            raise
    assert process.returncode == 0, printed[-6000:]
    return printed


def run_recipe(folder, packages, word):
    """Run the guide's command that has this word, as it is printed."""
    blocks = re.findall(r"^```bash\n(.*?)^```", GUIDE.read_text(), re.MULTILINE | re.DOTALL)
    (recipe,) = (block for block in blocks if word in block)
    # LLaMA-Factory starts torchrun, which a venv lacks if it borrows its torch from another.
    (folder / "bin").mkdir(exist_ok=True)
    (folder / "bin/torchrun").write_text(f"#!{sys.executable}\nfrom torch.distributed.run import main\nmain()\n")
    (folder / "bin/torchrun").chmod(0o755)
    printed = _call(["bash", "-ec", recipe], folder, packages)
    assert not re.search(r'File ".*mm_fsdp_ops', printed), printed[-4000:]  # Errors at exit leave the status at 0.
    return printed


def run_jobs(folder, packages, module, preloaded, jobs):
    """For each job's name, its worst exit status and all that it printed."""
    (folder / "jobs.json").write_text(json.dumps(jobs))
    statuses = _call([sys.executable, "-m", __name__, module, *preloaded], folder, packages).splitlines()[-1]
    return {name: (status, (folder / f"{name}.log").read_text()) for name, status in json.loads(statuses).items()}


def assert_trained(results):
    for name, (status, printed) in results.items():
        assert status == 0, (name, printed[-4000:])
        assert "no attention call" not in printed, name


def assert_refused(folder, results, causes):
    """`causes` has a part of the error for each job's name."""
    for name, cause in causes.items():
        status, printed = results[name]
        assert status != 0, name
        assert re.search(f"error: .*{cause}", printed), (name, printed[-4000:])
        assert not list(folder.glob(f"{name}/checkpoint-*")), name


def assert_same_run(actual, expected, metrics=("loss", "grad_norm", "eval_loss")):
    """Of two output folders, after three steps."""
    from safetensors.torch import load_file

    folders = [Path(folder, "checkpoint-3") for folder in (actual, expected)]
    for metric in metrics:
        ours, stock = (logged(folder.parent, metric) for folder in folders)
        assert stock, (expected, metric)
        assert ours == pytest.approx(stock, abs=TOLERANCE), (actual, metric)
    ours, stock = (load_file(next(folder.glob("*model.safetensors"))) for folder in folders)
    assert ours.keys() == stock.keys()
    assert max(float((ours[name] - stock[name]).abs().max()) for name in stock) < TOLERANCE, actual


def logged(folder, metric):
    history = json.loads(Path(folder, "checkpoint-3/trainer_state.json").read_text())["log_history"]
    return [row[metric] for row in history if metric in row]


def _be_a_rank(module, job, rank, port):
    log = os.open(f"{job.name}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    if job.ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_PORT=str(port))
        os.environ.update(WORLD_SIZE=str(job.ranks), LOCAL_WORLD_SIZE=str(job.ranks))
    if job.run_options is None:
        sys.argv = [module, *job.arguments]
        runpy.run_module(module, run_name="__main__")
    else:
        from mm_fsdp_ops.cli import main

        main(["run", *job.run_options.split(), "-m", module, *job.arguments])


def _serve(module, *preloaded):
    for name in *preloaded, "mm_fsdp_ops.training.startup", "mm_fsdp_ops.training.trainer":
        importlib.import_module(name)
    statuses = {}
    for job in (Job(*fields) for fields in json.loads(Path("jobs.json").read_text())):
        port, context = free_port(), multiprocessing.get_context("fork")
        ranks = [context.Process(target=_be_a_rank, args=(module, job, rank, port)) for rank in range(job.ranks)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        statuses[job.name] = max(abs(process.exitcode) for process in ranks)
    print(json.dumps(statuses))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
