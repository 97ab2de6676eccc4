"""The engine for verl, against verl's own FSDP2 engine in one process that has none of this package's patches."""

import importlib.util
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(importlib.util.find_spec("verl") is None, reason="needs verl"),
]

ROOT = Path(__file__).parents[2]
SFT_COMMAND, PPO_SETTINGS = re.findall(
    r"^```bash\n(.*?)^```", (ROOT / "docs/guides/verl.md").read_text(), re.MULTILINE | re.DOTALL
)
OURS = "mm_fsdp_ops.verl.engine"
SFT_RING = ["engine._target_=mm_fsdp_ops.verl.EngineConfig", "+engine.ring_size=2"]
ACTOR, REFERENCE, POLICY = "actor_rollout_ref.actor", "actor_rollout_ref.ref", "actor_rollout_ref.model"
WORDS = ["<pad>", "<eos>", "user", "assistant", *(f"w{number}" for number in range(44))]
REFUSED = {
    f"{ACTOR}.fsdp_config.mixed_precision.param_dtype=fp16": "bf16 or fp32",
    f"{ACTOR}.fsdp_config.qat.enable=true": "qat.enable=false",
    f"{ACTOR}.fsdp_config.forward_prefetch=true": "forward_prefetch=false",
    f"{ACTOR}.fsdp_config.ring_size=3": "must each divide the 2 ranks",
    f"{ACTOR}.fsdp_config.fsdp_size=1": "multiple of the 2 ranks",
    f"{ACTOR}.pad_to_length=true": "pad_to_length=false",
    f"{ACTOR}.strategy=fsdp_turbo": "Set it to fsdp2",
    f"{POLICY}.use_liger=true": "use_liger=false",
    f"{POLICY}.mtp.enable=true": "mtp.enable=false",
    f"{POLICY}.tiled_mlp.enabled=true": "mlp_tile_tokens",
    f"{POLICY}.lora.rank=2": "use model.lora_rank",
    f"+{POLICY}.override_config.attn_implementation=sdpa": "attn_implementation out",
    "critic.model.lora_rank=2": "lora_rank=0",
}
REFUSED_IN_USE = {
    "calculate_sum_pi_squared": "calculate_sum_pi_squared=false",
    "distillation_use_topk": "no top-k",
    "unmerged adapter": "lora.merge=true",
    "delta_sharded": "whole weights",
}


def make_inputs(folder):
    import pandas
    import peft
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
    tokenizer.chat_template = (
        "{% for message in messages %}{{ message.role }} {{ message.content }} <eos> {% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    )
    sizes = {"vocab_size": len(WORDS), "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.1}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    torch.manual_seed(0)
    models = {
        "dense": transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**sizes, tie_word_embeddings=True)),
        "moe": transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes, **experts)),
        "critic": transformers.Qwen3ForTokenClassification(transformers.Qwen3Config(**sizes, num_labels=1)),
    }
    for name, model in models.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(models["dense"], adapter).save_pretrained(folder / "adapter")

    def message(role):
        numbers = torch.randint(4, len(WORDS), (int(torch.randint(2, 20, ())),))
        return {"role": role, "content": " ".join(WORDS[number] for number in numbers)}

    chats = [[message("user"), message("assistant")] for _ in range(24)]
    pandas.DataFrame({"messages": chats}).to_parquet(folder / "chats.parquet")


def in_fp32_with_sgd(engine, optimizer):
    """Momentum gives the optimiser a state to resume."""
    return [
        f"+{engine}.mixed_precision={{param_dtype:fp32}}",
        f"{engine}.use_torch_compile=false",
        f"{optimizer}.optimizer=SGD",
        f"{optimizer}.lr=0.1",
        f"{optimizer}.override_optimizer_config={{momentum:0.9}}",
    ]


def on_stock_attention(model):
    return [f"+{model}.override_config.attn_implementation=sdpa", f"{model}.use_remove_padding=false"]


def small_sft(folder, name):
    """The token budget gives a step several micro-batches."""
    return [
        *in_fp32_with_sgd("engine", "optim"),
        *["data.train_batch_size=8", "data.max_token_len_per_gpu=48", "data.num_workers=0"],
        *[f"data.val_files={folder}/chats.parquet", "trainer.total_training_steps=3", "trainer.device=cpu"],
        *[f"trainer.default_local_dir={folder}/{name}", "checkpoint.save_contents=[model,optimizer,extra,hf_model]"],
    ]


def small_ppo(folder):
    return [
        *in_fp32_with_sgd(f"{ACTOR}.fsdp_config", f"{ACTOR}.optim"),
        *in_fp32_with_sgd("critic.fsdp", "critic.optim"),
        f"+{REFERENCE}.fsdp_config.mixed_precision={{param_dtype:fp32}}",
        *[f"{POLICY}.path={folder}/dense", f"critic.model.path={folder}/critic", "actor_rollout_ref.rollout.name=vllm"],
        *[f"{ACTOR}.use_dynamic_bsz=true", f"{ACTOR}.ppo_max_token_len_per_gpu=32"],
        *["critic.ppo_max_token_len_per_gpu=32", f"{ACTOR}.use_kl_loss=true", f"{ACTOR}.kl_loss_coef=0.1"],
        f"{ACTOR}.entropy_coeff=0.1",
    ]


def plan_of(folder):
    """Each world's size, and its jobs by name: a function of verl_jobs.py and its arguments."""

    def sft(name, model, *settings):
        inputs = [f"model.path={folder}/{model}", f"data.train_files={folder}/chats.parquet"]
        return "sft", [*inputs, "trainer.logger=[console]", *small_sft(folder, name), *settings]

    def lora(model):
        return [f"{model}.lora_rank=2", f"{model}.lora_adapter_path={folder}/adapter"]

    stock_sft = ["engine.strategy=fsdp2", *on_stock_attention("model")]
    stock_ppo = [*small_ppo(folder), f"{ACTOR}.strategy=fsdp2", "critic.strategy=fsdp2"]
    stock_ppo += [*on_stock_attention(POLICY), *on_stock_attention("critic.model")]
    our_ppo = [*small_ppo(folder), *PPO_SETTINGS.split()]
    split_experts = [*SFT_RING, "+engine.expert_parallel_size=2"]
    offloaded = ["engine.param_offload=true", "engine.optimizer_offload=true", "model.enable_activation_offload=true"]
    other_sizes = [f"{REFERENCE}.fsdp_config.ring_size=1", "critic.fsdp.ulysses_sequence_parallel_size=2"]
    hybrid = ["engine.fsdp_size=2", "engine.use_no_sync_for_gradient_accumulation=true"]
    stock = {
        "stock-dense": sft("stock-dense", "dense", *stock_sft),
        "stock-moe": sft("stock-moe", "moe", *stock_sft),
        "stock-lora": sft("stock-lora", "dense", *stock_sft, *lora("model")),
        "stock-ppo": ("ppo", stock_ppo),
        "stock-lora-actor": ("lora_actor", [*stock_ppo, *lora(POLICY)]),
    }
    two = {
        "lora": sft("lora", "dense", *SFT_RING, *lora("model"), *offloaded),
        "offload-policy": sft("offload-policy", "dense", *SFT_RING, "engine.offload_policy=true"),
        "ppo-ring": ("ppo", our_ppo),
        "lora-actor": ("lora_actor", [*our_ppo, *lora(POLICY)]),
        "refusals": ("refusals", our_ppo, list(REFUSED)),
        "moved-hook": ("moved_hook",),
    }
    four = {
        "replicas": sft("replicas", "dense", *SFT_RING, *hybrid),
        "merge": ("merge", f"{folder}/replicas/global_step_3", f"{folder}/merged"),
        "ulysses": sft("ulysses", "dense", *SFT_RING, "engine.ulysses_sequence_parallel_size=2"),
        "experts": sft("experts", "moe", *split_experts, "trainer.save_freq=2"),
        "resumed": sft("resumed", "moe", *split_experts, f"trainer.resume_from_path={folder}/experts/global_step_2"),
        "ppo-replicas": ("ppo", our_ppo),
        "ppo-other-sizes": ("ppo", [*our_ppo, *other_sizes]),
    }
    return [(1, stock), (2, two), (4, four)]


def launch(command, folder):
    """Run a shell command, and leave none of its processes behind."""
    environment = os.environ | ENVIRONMENT | {"MODEL": f"{folder}/dense", "DATA": f"{folder}/chats.parquet"}
    environment["PYTHONPATH"] = str(ROOT)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(["bash", "-c", command], cwd=folder, env=environment, **options) as process:
        try:
            output, errors = process.communicate(timeout=270)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)
    assert process.returncode == 0, errors[-6000:]
    return output


ENVIRONMENT = {"VERL_PLATFORM": "cpu", "VERL_USE_EXTERNAL_MODULES": "ut.hosts.verl_on_cpu", "VERL_ENGINE_DEVICE": "cuda", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The results of all jobs."""
    folder = tmp_path_factory.mktemp("verl")
    make_inputs(folder)
    (folder / "plan.json").write_text(json.dumps(plan_of(folder)))
    launch(shlex.join([sys.executable, "-m", "ut.hosts.verl_jobs", str(folder / "plan.json")]), folder)
    return folder


def result(folder, name):
    return torch.load(folder / f"{name}.pt", weights_only=False)


def logged(text):
    """Each step's loss and gradient norm, and then the validation loss."""
    found = re.findall(r"(?:train/loss|train/grad_norm|val/loss):(\S+)", text)
    return torch.tensor([float(value) for value in found])


def log_of(folder, name):
    return logged((folder / f"{name}.0.log").read_text())


def exported(folder, name):
    return load_file(folder / name / "global_step_3/huggingface/model.safetensors")


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def without_tied_head(weights):
    """A checkpoint has a tied weight once, and so has `named_weights`."""
    return {name: weight for name, weight in weights.items() if name != "lm_head.weight"}


def assert_trained(weights, source):
    before = load_file(source / "model.safetensors")
    assert max((weights[name] - before[name]).abs().max() for name in before) > 1e-2


def test_the_command_in_the_guide(folder):
    torchrun = f'torchrun() {{ {shlex.quote(sys.executable)} -m torch.distributed.run "$@"; }}'
    output = launch(f"{torchrun}\n{SFT_COMMAND.strip()} {shlex.join(small_sft(folder, 'guide'))}", folder)
    assert len(logged(output)) == 7
    assert_close(logged(output), log_of(folder, "stock-dense"))
    assert_close(exported(folder, "guide"), exported(folder, "stock-dense"))
    assert_trained(exported(folder, "guide"), folder / "dense")
    assert [path.name for path in (folder / "guide/global_step_3").glob("data_*")] == ["data_0.pt"]  # One replica.


@pytest.mark.parametrize(
    ("name", "model"), [("replicas", "dense"), ("ulysses", "dense"), ("offload-policy", "dense"), ("experts", "moe")]
)
def test_sft(folder, name, model):
    ours, stock = result(folder, name), result(folder, f"stock-{model}")
    assert ours["engine"] == OURS != stock["engine"]
    assert len(log_of(folder, name)) == 7
    assert_close(log_of(folder, name), log_of(folder, f"stock-{model}"))
    assert_close(exported(folder, name), exported(folder, f"stock-{model}"))
    assert_trained(exported(folder, name), folder / model)
    weights = stock["rollout"][0]
    assert_close(ours["rollout"], (without_tied_head(weights) if model == "dense" else weights, None))


def test_a_resumed_run_with_split_experts_takes_the_same_last_step(folder):
    assert torch.equal(log_of(folder, "resumed"), log_of(folder, "experts")[-3:])
    torch.testing.assert_close(exported(folder, "resumed"), exported(folder, "experts"), atol=0, rtol=0)


def test_verls_merger_reads_a_checkpoint(folder):
    expected = {name: weight.bfloat16() for name, weight in exported(folder, "replicas").items()}
    merged = without_tied_head(load_file(folder / "merged/model.safetensors"))
    torch.testing.assert_close(merged, expected, atol=0, rtol=0)


def test_sft_with_lora(folder):
    ours, stock = result(folder, "lora"), result(folder, "stock-lora")
    assert len(log_of(folder, "lora")) == 7
    assert_close(log_of(folder, "lora"), log_of(folder, "stock-lora"))
    for part in "rollout", "base":
        assert_close(ours[part][0], without_tied_head(stock[part][0]))
        assert ours[part][1] == stock[part][1]

    merged, adapter = ours["merged"]
    assert adapter is None
    assert_close(exported(folder, "lora"), merged)
    # verl rounds merged weights to bf16.
    in_bf16 = {name: weight.bfloat16() for name, weight in merged.items()}
    torch.testing.assert_close(in_bf16, without_tied_head(stock["merged"][0]))


@pytest.mark.parametrize("name", ["ppo-ring", "ppo-replicas", "ppo-other-sizes"])
def test_the_actor_the_reference_and_the_critic_with_the_settings_in_the_guide(folder, name):
    ours, stock = result(folder, name), result(folder, "stock-ppo")
    assert ours["engines"] == {OURS} != stock["engines"]
    assert set(ours["scores"]["old"]) == {"log_probs", "entropy"}
    assert_close(ours["scores"], stock["scores"])
    for role, source in ("actor", "dense"), ("critic", "critic"):
        assert ours[role]["steps"].shape == (3, 2)
        assert_close(ours[role]["steps"], stock[role]["steps"])
        assert_close(ours[role]["weights"], without_tied_head(stock[role]["weights"]))
        assert_trained(ours[role]["weights"], folder / source)


def test_an_actor_with_lora_is_its_own_reference(folder):
    ours = result(folder, "lora-actor")
    assert_close(ours, result(folder, "stock-lora-actor"))
    assert (ours["scores"]["reference"]["log_probs"] - ours["scores"]["old"]["log_probs"]).abs().max() > 0.1


@pytest.mark.parametrize(("case", "remedy"), (REFUSED | REFUSED_IN_USE).items())
def test_refusals(folder, case, remedy):
    assert remedy in result(folder, "refusals")[case]


def test_a_moved_hook_names_the_releases_that_have_run(folder):
    assert re.search("_init_device_mesh.*0.9.1", result(folder, "moved-hook"))


def test_importing_the_package_loads_nothing_of_verl(tmp_path):
    code = "import sys; from mm_fsdp_ops import *; import mm_fsdp_ops.cli; assert 'verl' not in sys.modules"
    launch(shlex.join([sys.executable, "-c", code]), tmp_path)
