"""What the ranks of test_verl_engine.py run: `python -m ut.hosts.verl_jobs PLAN`.

Importing verl takes longer than all the jobs, so one process does that, and forks the ranks of each world in turn.
"""

import contextlib
import copy
import functools
import gc
import json
import multiprocessing
import multiprocessing.connection
import os
import pickle
import sys
from pathlib import Path
from unittest import mock

import hydra
import omegaconf
import torch
import torch.distributed as dist
import transformers
import verl.trainer.sft_trainer
import verl.utils.model
from torch.distributed.fsdp import CPUOffloadPolicy
from verl.model_merger.base_model_merger import ModelMergerConfig
from verl.model_merger.fsdp_model_merger import FSDPModelMerger
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass, validate_config
from verl.utils.device import get_torch_device
from verl.utils.distributed import initialize_global_process_group
from verl.workers.config import FSDPEngineConfig
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp import transformer_impl
from verl.workers.engine_workers import ActorRolloutRefWorker, TrainingWorker, TrainingWorkerConfig
from verl.workers.utils.losses import value_loss
from verl.workers.utils.padding import left_right_2_no_padding, no_padding_2_padding

import mm_fsdp_ops as mm
from ut import models
from ut.ranks import free_port

SAMPLES, PROMPT, RESPONSE, STEPS = 8, 12, 20, 3


def compose(name, settings):
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        return hydra.compose(name, settings)


def rollout_weights(engine, **options):
    weights, adapter = engine.get_per_tensor_param(**options)
    return {name: weight.to("cpu", copy=True) for name, weight in weights}, adapter


def sft(settings):
    trainer = verl.trainer.sft_trainer.SFTTrainer(compose("sft_trainer_engine", settings))
    with mm.record_routes() as routes:
        trainer.fit()
    engine = trainer.engine
    result = {"engine": type(engine).__module__, "rollout": rollout_weights(engine, base_sync_done=True)}
    result["attention"] = {route.parallel for route in routes}
    result["meshes"] = {weight.device_mesh.mesh_dim_names for weight in engine.module.parameters()}
    if trainer.model_config.lora_rank:
        result["base"] = rollout_weights(engine, base_sync_done=False)
        trainer.model_config.lora["merge"] = True
        result["merged"] = rollout_weights(engine, base_sync_done=True)
    return result


def merge(checkpoint, target):
    if dist.get_rank() == 0:
        config = ModelMergerConfig(
            "merge", "fsdp", target, local_dir=checkpoint, hf_model_config_path=f"{checkpoint}/huggingface"
        )
        FSDPModelMerger(config).merge_and_save()


def add_images(tensors):
    """Only the first samples get one, so that some replicas and micro-batches have none."""
    image = models.sample("qwen3_vl", (4, 4))
    start, end = PROMPT - image["input_ids"].shape[1], PROMPT
    positions = tensors["position_ids"][:, None].repeat(1, 4, 1)  # The text's own, then time, height and width.
    media = [{} for _ in range(SAMPLES)]
    for sample in range(3):
        tensors["input_ids"][sample, start:end] = image["input_ids"][0]
        tensors["attention_mask"][sample, :end] = 1
        positions[sample] = torch.arange(PROMPT + RESPONSE)
        positions[sample, 1:, start + 1 : end - 1] = start + 1 + torch.tensor([[0] * 4, [0, 0, 1, 1], [0, 1, 0, 1]])
        positions[sample, 1:, end - 1 :] -= 2
        media[sample] = {
            "pixel_values": image["pixel_values"] * (sample + 1),
            "image_grid_thw": image["image_grid_thw"],
            "images_seqlens": torch.tensor([16]),
        }
    tensors |= {"position_ids": positions, "multi_modal_inputs": media}


def picks_for(input_ids):
    return ((input_ids[..., None, None] + torch.tensor([[0, 1], [2, 3]])) % 4).to(torch.uint8)


def fixed_rollout(engine, **metadata):
    """This replica's part of it, in the form that verl's trainer gives to a worker."""
    generator = torch.Generator().manual_seed(0)
    input_ids = torch.randint(4, 40, (SAMPLES, PROMPT + RESPONSE), generator=generator)
    starts = torch.randint(PROMPT - 1, (SAMPLES, 1), generator=generator)
    input_ids[5:, :PROMPT], starts[4:] = input_ids[4, :PROMPT], 0  # The last four are answers to one prompt.
    ends = torch.randint(PROMPT + 1, PROMPT + RESPONSE, (SAMPLES, 1), generator=generator)
    columns = torch.arange(PROMPT + RESPONSE)
    mask = ((starts <= columns) & (columns < ends)).long()
    tensors = {
        "input_ids": input_ids,
        "attention_mask": mask,
        "position_ids": (columns - starts).clamp(min=0),
        "prompts": input_ids[:, :PROMPT],
        "responses": input_ids[:, PROMPT:],
        "response_mask": mask[:, PROMPT:],
        "temperature": torch.linspace(0.6, 2, SAMPLES).clamp(max=1.3),
    }
    for name, mean in {"old_log_probs": -4, "ref_log_prob": -4, "advantages": 0, "values": 0, "returns": 1}.items():
        tensors[name] = mean + 0.3 * torch.randn(SAMPLES, RESPONSE, generator=generator)
    if hasattr(engine.model_config.hf_config, "vision_config"):
        add_images(tensors)
    if getattr(engine.engine_config, "replays_routes", False):
        tensors["routed_experts"] = picks_for(input_ids)
    count = SAMPLES // engine.get_data_parallel_size()
    start = count * engine.get_data_parallel_rank()
    own = {name: values[start : start + count] for name, values in tensors.items() if name not in metadata}
    batch = left_right_2_no_padding(tensordict_utils.get_tensordict(own))
    tensordict_utils.assign_non_tensor(batch, **metadata)
    return batch


def infer(worker, **metadata):
    """The results for the responses of all replicas, in order."""
    batch = fixed_rollout(worker.engine, compute_loss=False, **metadata)
    output = worker.infer_batch(batch)
    own = None
    if output is not None:
        own = {name: no_padding_2_padding(values, batch) for name, values in output.items() if name != "metrics"}
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, own)
    return {name: torch.cat([part[name] for part in parts if part]) for name in parts[0]}


def update(worker, **metadata):
    steps = []
    for _ in range(STEPS):
        batch = fixed_rollout(worker.engine, global_batch_size=SAMPLES, mini_batch_size=SAMPLES, **metadata)
        output = worker.train_mini_batch(batch)
        if output is not None:
            metrics = tensordict_utils.get(output, "metrics")
            steps.append([*metrics["loss"], *metrics["grad_norm"]])
    return {"steps": torch.tensor(steps), "weights": rollout_weights(worker.engine, base_sync_done=True)[0]}


def hybrid_worker(config, role):
    worker = ActorRolloutRefWorker(config.actor_rollout_ref, role)
    worker.init_model()
    return getattr(worker, role)


def critic_worker(config):
    critic = omega_conf_to_dataclass(config.critic)
    critic.engine.max_token_len_per_gpu = critic.engine.infer_max_token_len_per_gpu = critic.ppo_max_token_len_per_gpu
    settings = TrainingWorkerConfig(
        model_type="value_model",
        model_config=critic.model,
        engine_config=critic.engine,
        optimizer_config=critic.optim,
        checkpoint_config=critic.checkpoint,
    )
    worker = TrainingWorker(pickle.loads(pickle.dumps(settings)))  # As Ray would send it.
    worker.reset()
    worker.set_loss_fn(functools.partial(value_loss, config=critic))
    return worker


def ppo(settings):
    config = compose("ppo_trainer", settings)
    validate_config(config, use_reference_policy=True, use_critic=True)
    reference, actor, critic = hybrid_worker(config, "ref"), hybrid_worker(config, "actor"), critic_worker(config)
    scores = {
        "reference": infer(reference, temperature=0.7),
        "old": infer(actor, calculate_entropy=True),
        "values": infer(critic),
    }
    return {
        "engines": {type(worker.engine).__module__ for worker in (reference, actor, critic)},
        "replicas": [worker.engine.get_data_parallel_size() for worker in (reference, actor, critic)],
        "scores": scores,
        "actor": update(actor, calculate_entropy=True),
        "critic": update(critic),
    }


def lora_actor(settings):
    """With LoRA, the reference is the actor without its adapter."""
    actor = hybrid_worker(compose("ppo_trainer", settings), "actor")
    scores = {"reference": infer(actor, no_lora_adapter=True), "old": infer(actor)}
    trained = update(actor)
    weights, _ = actor.engine.get_per_tensor_param(base_sync_done=True)
    adapter = dict(weights) if dist.get_rank() == 0 else None  # verl's SGLang rollout reads it on some ranks only.
    return {"scores": scores, "actor": trained, "adapter": adapter}


def replayed(settings):
    """The actor's log-probs, those of the model on each sample with its picks, and whether a prompt was shared."""
    from mm_fsdp_ops.verl import batches

    actor = hybrid_worker(compose("ppo_trainer", settings), "actor")
    batch = fixed_rollout(actor.engine, compute_loss=False, temperature=1.0)
    with mock.patch.object(batches, "token_log_probs", wraps=batches.token_log_probs) as scoring:
        output = actor.infer_batch(batch)
    if output is None:
        return None
    model = transformers.AutoModelForCausalLM.from_pretrained(actor.engine.model_config.local_path)
    expected = []
    for ids in batch["input_ids"].unbind():
        logits = model(ids[None], routed_experts=picks_for(ids[None])).logits[0, :-1]
        expected += [-torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none"), torch.zeros(1)]
    shares = any(call.args[1]["batch_record"].shard.tree is not None for call in scoring.call_args_list)
    return output["log_probs"].values(), torch.cat(expected).detach(), shares


def first_weights(settings):
    actor = hybrid_worker(compose("ppo_trainer", settings), "actor")
    return rollout_weights(actor.engine, base_sync_done=True)[0]


def after_verls_reference(settings):
    """The message for an actor on our engine. verl builds the reference first."""
    worker = ActorRolloutRefWorker(compose("ppo_trainer", settings).actor_rollout_ref, "actor_rollout_ref")
    try:
        with mock.patch("mm_fsdp_ops.verl.engine.require_served"):  # It would refuse the SDPA that verl's needs here.
            worker.init_model()
    except mm.UnsupportedError as error:
        return str(error)


def vision_actor(settings):
    actor = hybrid_worker(compose("ppo_trainer", settings), "actor")
    return {"scores": infer(actor, calculate_entropy=True), "actor": update(actor)}


def new_critic(settings, checkpoint):
    """The values of a critic that starts from a language model, and those that transformers gets from its export."""
    critic = critic_worker(compose("ppo_trainer", settings))
    update(critic)
    critic.save_checkpoint(checkpoint)
    batch = fixed_rollout(critic.engine, compute_loss=False)
    output = critic.infer_batch(batch)
    if output is None:
        return None
    exported = transformers.AutoModelForTokenClassification.from_pretrained(f"{checkpoint}/huggingface")
    expected = [exported(input_ids[None]).logits[0, :, 0] for input_ids in batch["input_ids"].unbind()]
    return output["values"].values(), torch.cat(expected)


def refusals(settings, cases):
    """Each case's message, or None if it was not refused."""
    base = compose("ppo_trainer", settings)

    def message(call):
        try:
            call()
        except (mm.MMError, hydra.errors.InstantiationException) as error:
            return str(error)

    def build(case):
        config = copy.deepcopy(base)
        with omegaconf.open_dict(config):
            config.merge_with_dotlist(case.split())
        return critic_worker(config) if case.startswith("critic") else hybrid_worker(config, "actor")

    messages = {case: message(functools.partial(build, case)) for case in cases}
    actor = build("actor_rollout_ref.model.lora_rank=2")
    for flag in "calculate_sum_pi_squared", "distillation_use_topk":
        messages[flag] = message(functools.partial(infer, actor, **{flag: True}))
    messages["verl's engine too"] = message(lambda: transformer_impl.FSDPEngine(None, None, None, None))
    messages["no _target_"] = message(lambda: type(actor.engine)(None, FSDPEngineConfig()))
    messages["pad_mode"] = message(functools.partial(infer, actor, pad_mode="right"))
    messages["unmerged adapter"] = message(actor.engine.get_per_tensor_param)
    messages["delta_sharded"] = message(actor.engine.prime_delta_snapshots)
    return messages


def waits_in_an_offload(settings):
    """A buffer on the meta device stands in for the one tensor that lies on an accelerator."""
    model = hybrid_worker(compose("ppo_trainer", settings), "actor").engine.module
    model.model.layers[0].register_buffer("elsewhere", torch.empty(1, device="meta"))
    with mock.patch.object(get_torch_device(), "synchronize") as synchronize:
        model._apply(lambda tensor: torch.zeros(1) if tensor.is_meta else tensor)
    return synchronize.call_count


def registered():
    """The engines that verl would choose on each kind of device."""
    chosen = {}
    for device in "npu", "cuda":
        with mock.patch.dict(os.environ, VERL_ENGINE_DEVICE=device):
            engines = [EngineRegistry.get_engine_cls(kind, "mm_fsdp_ops") for kind in ("language_model", "value_model")]
        chosen[device] = [engine.__name__ for engine in engines]
    return chosen


def moved_hook():
    from mm_fsdp_ops.verl.hooks import require_hooks

    del verl.workers.engine.FSDPEngine._init_device_mesh
    try:
        require_hooks()
    except mm.PatchError as error:
        return str(error)


def stock_critic(local_path, torch_dtype, model_config, trust_remote_code):
    """verl's own loader insists on flash-attn."""
    return transformers.AutoModelForTokenClassification.from_pretrained(local_path, config=model_config)


def run_rank(environment, folder, jobs):
    os.environ.update(environment)
    torch.set_num_threads(1)
    verl.utils.model.load_valuehead_model = stock_critic
    # verl's own reference would pin its weights, which needs an accelerator.
    transformer_impl.CPUOffloadPolicy = lambda pin_memory: CPUOffloadPolicy(pin_memory=False)
    initialize_global_process_group(timeout_second=120)
    for name, (function, *arguments) in jobs.items():
        torch.manual_seed(0)
        log = folder / f"{name}.{dist.get_rank()}.log"
        with log.open("w") as file, contextlib.redirect_stdout(file):
            result = globals()[function](*arguments)
        if dist.get_rank() == 0:
            torch.save(result, folder / f"{name}.pt")
        dist.barrier()


def run_world(size, folder, jobs):
    shared = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks = []
    for rank in map(str, range(size)):
        arguments = shared | {"RANK": rank, "LOCAL_RANK": rank}, folder, jobs
        ranks.append(multiprocessing.get_context("fork").Process(target=run_rank, args=arguments, daemon=True))
        ranks[-1].start()
    while ranks:
        multiprocessing.connection.wait([rank.sentinel for rank in ranks])
        exit_codes = [rank.exitcode for rank in ranks]
        if any(exit_codes):
            sys.exit(f"A rank of {size} has failed.")
        ranks = [rank for rank, code in zip(ranks, exit_codes, strict=True) if code is None]


if __name__ == "__main__":
    plan = Path(sys.argv[1])
    for name in mm.__all__:  # Each rank would otherwise import these for itself.
        getattr(mm, name)
    gc.freeze()  # verl collects garbage often, and would walk all that has been imported.
    for world, jobs_of_world in json.loads(plan.read_text()):
        run_world(world, plan.parent, jobs_of_world)
