"""The engine for verl, against verl's own FSDP2 engine in one process that has none of this package's patches."""

import importlib.util
import json
import os
import re
import shlex
import signal
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from ut import models
from ut.hosts import verl_sft
from ut.hosts.verl_sft import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(importlib.util.find_spec("verl") is None, reason="needs verl"),
]

SFT_COMMAND, PPO_SETTINGS = re.findall(
    r"^```bash\n(.*?)^```", (ROOT / "docs/guides/verl.md").read_text(), re.MULTILINE | re.DOTALL
)
OURS = "mm_fsdp_ops.verl.engine"
SFT_RING = ["engine._target_=mm_fsdp_ops.verl.EngineConfig", "+engine.ring_size=2"]
ACTOR, REFERENCE, POLICY = "actor_rollout_ref.actor", "actor_rollout_ref.ref", "actor_rollout_ref.model"
REFUSED = {
    f"{ACTOR}.fsdp_config.mixed_precision.param_dtype=fp16": "bf16 or fp32",
    f"{ACTOR}.fsdp_config.router_replay.mode=R2": "R3 or disabled",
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
    f"{POLICY}.lora_adapter_path=adapter": "adapter's rank",
    f"{POLICY}.enable_activation_offload=true {POLICY}.enable_gradient_checkpointing=false": "checkpointing=true",
    f"{POLICY}.override_config.attn_implementation=sdpa": "attn_implementation out",
    f"{POLICY}.path=remote {POLICY}.trust_remote_code=true": "trust_remote_code=false",
    "critic.model.path=vision": "no token classifier for qwen3_vl",
    "critic.model.lora_rank=2": "lora_rank=0",
}
REFUSED_IN_USE = {
    "calculate_sum_pi_squared": "calculate_sum_pi_squared=false",
    "distillation_use_topk": "no top-k",
    "verl's engine too": "for the actor, the reference and the critic",
    "no _target_": "Set their _target_",
    "pad_mode": "pad_mode=no_padding",
    "unmerged adapter": "lora.merge=true",
    "delta_sharded": "whole weights",
}


def make_inputs(folder):
    """A folder for each model, all with one tokenizer, and an adapter for the dense one."""
    verl_sft.write_model_and_data(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
    dense = models.build("qwen3", "eager", num_attention_heads=4)
    critic_config = transformers.Qwen3Config(**models.GQA, num_labels=1)
    by_name = {
        "dense": dense,
        "critic": transformers.Qwen3ForTokenClassification(critic_config),
        "moe": models.build("qwen3_moe", "eager", num_experts=4),
        "vision": models.build("qwen3_vl", "eager"),
        "vision-moe": models.build("qwen3_vl_moe", "eager"),
        "remote": models.build("qwen3", "eager", auto_map={"AutoModelForCausalLM": "own.Qwen3ForCausalLM"}),
    }
    for name, model in by_name.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    adapter = peft.LoraConfig(
        task_type="CAUSAL_LM", r=2, lora_alpha=1, target_modules="all-linear", init_lora_weights=False
    )
    peft.get_peft_model(dense, adapter).save_pretrained(folder / "adapter", save_embedding_layers=False)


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
        *["data.train_batch_size=4", "data.max_token_len_per_gpu=32", "data.num_workers=0"],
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

    def sft_in_bf16(name, model, *settings):
        inputs = [f"model.path={folder}/{model}", f"data.train_files={folder}/chats.parquet"]
        return "sft", [*inputs, "trainer.logger=[console]", *small_sft(folder, name), *settings]

    def sft(name, model, *settings):
        return sft_in_bf16(name, model, *in_fp32_with_sgd("engine", "optim"), *settings)

    stock_sft = ["engine.strategy=fsdp2", *on_stock_attention("model")]
    stock_ppo = [*small_ppo(folder), f"{ACTOR}.strategy=fsdp2", "critic.strategy=fsdp2"]
    stock_ppo += [*on_stock_attention(POLICY), *on_stock_attention("critic.model")]
    our_ppo = [*small_ppo(folder), *PPO_SETTINGS.split()]
    new_adapter = ["model.lora_rank=2", "model.lora_alpha=2"]
    saved_adapter = [f"{POLICY}.lora_rank=2", f"{POLICY}.lora_adapter_path={folder}/adapter"]
    vision = f"{POLICY}.path={folder}/vision"
    vision_moe = f"{POLICY}.path={folder}/vision-moe"
    only_our_actor = [f"{ACTOR}.fsdp_config._target_=mm_fsdp_ops.verl.EngineConfig"]
    new_head = [f"critic.model.path={folder}/dense", "critic.checkpoint.save_contents=[hf_model]"]
    experts = [*SFT_RING, "+engine.expert_parallel_size=2"]
    offloaded = ["engine.param_offload=true", "engine.optimizer_offload=true", "model.enable_activation_offload=true"]
    less_memory = ["engine.offload_policy=true", "+engine.mlp_tile_tokens=8", "+engine.skip_flash_attn_recompute=true"]
    hybrid = ["engine.fsdp_size=2", "engine.use_no_sync_for_gradient_accumulation=true"]
    hybrid += ["data.use_dynamic_bsz=false", "data.micro_batch_size_per_gpu=1"]
    other_sizes = [f"{REFERENCE}.fsdp_config.ring_size=1", "critic.fsdp.ring_size=1"]
    other_sizes += ["critic.fsdp.ulysses_sequence_parallel_size=2"]
    stock = {
        "stock-dense": sft("stock-dense", "dense", *stock_sft),
        "stock-bf16": sft_in_bf16("stock-bf16", "dense", *stock_sft),
        "stock-moe": sft("stock-moe", "moe", *stock_sft),
        "stock-lora": sft("stock-lora", "dense", *stock_sft, *new_adapter),
        "stock-ppo": ("ppo", stock_ppo),
        "stock-lora-actor": ("lora_actor", [*stock_ppo, *saved_adapter]),
        "stock-vision": ("vision_actor", [*stock_ppo, vision]),
        "stock-vision-moe": ("first_weights", [*stock_ppo, vision_moe]),
    }
    four = {
        "replicas": sft("replicas", "dense", *SFT_RING, *hybrid),
        "merge": ("merge", f"{folder}/replicas/global_step_3", f"{folder}/merged"),
        "ulysses": sft("ulysses", "dense", *SFT_RING, "engine.ulysses_sequence_parallel_size=2", *less_memory),
        "ppo-replicas": ("ppo", [*our_ppo, *other_sizes]),
        "vision": ("vision_actor", [*our_ppo, vision]),
        "experts": sft("experts", "moe", *experts, "trainer.save_freq=2"),
    }
    again = {"resumed": sft("resumed", "moe", *experts, f"trainer.resume_from_path={folder}/experts/global_step_2")}
    mixed = {"mixed": ("after_verls_reference", [*stock_ppo, *only_our_actor])}
    two = {
        "bf16": sft_in_bf16("bf16", "dense", *SFT_RING),
        "lora": sft("lora", "dense", *SFT_RING, *new_adapter, *offloaded),
        "ppo-ring": ("ppo", our_ppo),
        "lora-actor": ("lora_actor", [*our_ppo, *saved_adapter]),
        "vision-moe": ("first_weights", [*our_ppo, vision_moe, f"+{ACTOR}.fsdp_config.expert_parallel_size=2"]),
        "replayed": (
            "replayed",
            [*our_ppo, f"{POLICY}.path={folder}/moe", f"+{ACTOR}.fsdp_config.router_replay.mode=R3"],
        ),
        "new-critic": ("new_critic", [*our_ppo, *new_head], f"{folder}/new-critic"),
        "refusals": ("refusals", our_ppo, list(REFUSED)),
        "waits": ("waits_in_an_offload", our_ppo),
        "registered": ("registered",),
        "moved-hook": ("moved_hook",),
    }
    return [(1, stock), (1, mixed), (2, two), (4, four), (4, again)]


def launch(command, folder):
    """Run a shell command, and leave none of its processes behind."""
    environment = os.environ | verl_sft.environment() | {"MODEL": f"{folder}/dense", "DATA": f"{folder}/chats.parquet"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(["bash", "-c", command], cwd=folder, env=environment, **options) as process:
        try:
            output, errors = process.communicate(timeout=840)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)
    assert process.returncode == 0, errors[-6000:]
    return output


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
    return torch.tensor(verl_sft.logged(text, "(?:train/loss|train/grad_norm|val/loss)"))


def log_of(folder, name):
    return logged((folder / f"{name}.0.log").read_text())


def exported(folder, name):
    return verl_sft.saved_weights(folder / name)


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
    settings = [*small_sft(folder, "guide"), *in_fp32_with_sgd("engine", "optim")]
    output = launch(f"{torchrun}\n{SFT_COMMAND.strip()} {shlex.join(settings)}", folder)
    assert len(logged(output)) == 7
    assert_close(logged(output), log_of(folder, "stock-dense"))
    assert_close(exported(folder, "guide"), exported(folder, "stock-dense"))
    assert_trained(exported(folder, "guide"), folder / "dense")
    assert [path.name for path in (folder / "guide/global_step_3").glob("data_*")] == ["data_0.pt"]  # One replica.


@pytest.mark.parametrize(("name", "model"), [("replicas", "dense"), ("ulysses", "dense"), ("experts", "moe")])
def test_sft(folder, name, model):
    ours, stock = result(folder, name), result(folder, f"stock-{model}")
    assert ours["engine"] == OURS != stock["engine"]
    assert len(log_of(folder, name)) == 7
    assert_close(log_of(folder, name), log_of(folder, f"stock-{model}"))
    assert_close(exported(folder, name), exported(folder, f"stock-{model}"))
    assert_trained(exported(folder, name), folder / model)
    weights = stock["rollout"][0]
    assert_close(ours["rollout"], (without_tied_head(weights) if model == "dense" else weights, None))


def test_the_sizes_take_effect(folder):
    assert result(folder, "replicas")["attention"] == {"ring"}
    assert result(folder, "ulysses")["attention"] == {"hybrid"}
    assert result(folder, "replicas")["meshes"] == {("ddp", "fsdp")}
    assert result(folder, "experts")["meshes"] == {("fsdp",), ("extra_shard", "extra")}


def test_sft_in_verls_default_precision(folder):
    """bf16 has 8 bits, so the two engines round differently."""
    assert len(log_of(folder, "bf16")) == 7
    torch.testing.assert_close(log_of(folder, "bf16"), log_of(folder, "stock-bf16"), atol=0, rtol=1e-2)
    assert log_of(folder, "bf16")[0] != log_of(folder, "replicas")[0]


def test_new_processes_resume_a_run_with_split_experts_and_take_the_same_last_step(folder):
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


@pytest.mark.parametrize(("name", "replicas"), [("ppo-ring", [1, 1, 1]), ("ppo-replicas", [4, 2, 2])])
def test_the_reference_the_actor_and_the_critic_with_the_settings_in_the_guide(folder, name, replicas):
    ours, stock = result(folder, name), result(folder, "stock-ppo")
    assert ours["engines"] == {OURS} != stock["engines"]
    assert ours["replicas"] == replicas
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


def test_an_actor_with_images_on_one_replica_of_two(folder):
    ours = result(folder, "vision")
    assert_close(ours, result(folder, "stock-vision"))
    tower = {name: weight for name, weight in ours["actor"]["weights"].items() if ".visual." in name}
    before = load_file(folder / "vision/model.safetensors")
    assert max((weight - before[name]).abs().max() for name, weight in tower.items()) > 1e-3


def test_the_rollout_gets_experts_one_by_one_where_a_checkpoint_stacks_them(folder):
    ours = result(folder, "vision-moe")
    assert "model.language_model.layers.0.mlp.experts.7.up_proj.weight" in ours
    torch.testing.assert_close(ours, result(folder, "stock-vision-moe"), atol=0, rtol=0)


def test_an_actor_replays_the_rollouts_routes_and_shares_prompts(folder):
    log_probs, expected, shares = result(folder, "replayed")
    assert_close(log_probs, expected)
    assert shares


def test_a_critic_starts_from_a_language_model_and_is_exported(folder):
    values, from_export = result(folder, "new-critic")
    assert_close(values, from_export)


def test_an_offload_waits_for_each_copy_to_the_host(folder):
    assert result(folder, "waits") == 1


def test_the_engine_registers_for_ascend_and_cuda(folder):
    assert result(folder, "registered") == {device: ["Engine", "CriticEngine"] for device in ("npu", "cuda")}


@pytest.mark.parametrize(("case", "remedy"), (REFUSED | REFUSED_IN_USE).items())
def test_refusals(folder, case, remedy):
    assert remedy in result(folder, "refusals")[case]


def test_verls_own_reference_is_refused_although_it_is_built_first(folder):
    assert "for the actor, the reference and the critic" in result(folder, "mixed")


def test_a_moved_hook_names_the_releases_that_have_run(folder):
    assert re.search("_init_device_mesh.*0.9.1", result(folder, "moved-hook"))


def test_importing_the_package_loads_nothing_of_verl(tmp_path):
    code = "import sys; from mm_fsdp_ops import *; import mm_fsdp_ops.cli; assert 'verl' not in sys.modules"
    launch(shlex.join([sys.executable, "-c", code]), tmp_path)
