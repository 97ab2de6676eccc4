"""Counts a step's work, for MFU: the share of a device's peak rate that goes into the model's own matmuls."""

import math
import timeit
from typing import Any

import torch


def of_batch(model: Any, batch: dict[str, torch.Tensor]) -> float:
    """Forward and backward. Recomputation, masked pairs, recurrent layers' states and vision towers do not count.

    It is 0 for a model whose sizes it cannot read.
    """
    config, head = model.config.get_text_config(), model.get_output_embeddings()

    def setting(*names: str) -> int:
        return next((x for name in names if isinstance(x := getattr(config, name, None), int) and x), 0)

    experts = setting("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
    picks = setting("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
    layers, heads = setting("num_hidden_layers"), setting("num_attention_heads")
    if head is None or not (layers and heads) or bool(experts) != bool(picks):
        return 0
    decoder = model.get_decoder() if hasattr(model, "get_decoder") else model
    unused = {head.weight, *(x.weight for x in decoder.modules() if isinstance(x, torch.nn.Embedding))}
    matrices = ((name, x) for name, x in decoder.named_parameters() if x.ndim > 1 and x not in unused)
    weights = head.weight.numel()
    for name, x in matrices:
        is_routed = experts and (".experts." in name or (x.ndim == 3 and len(x) == experts))
        weights += x.numel() * (picks / experts if is_routed else 1)

    positions = batch["position_ids"][0] if batch["position_ids"].ndim == 3 else batch["position_ids"]
    keys = positions - positions.min() + 1  # That each query sees, if there is no window.
    window = setting("sliding_window") or int(keys.max())
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * layers
    seen = {"sliding_attention": int(keys.clamp(max=window).sum()), "linear_attention": 0}
    pairs = sum(seen.get(kind, int(keys.sum())) for kind in kinds)
    widths = (heads * setting(name, "head_dim") or setting("hidden_size") for name in ("qk_head_dim", "v_head_dim"))
    return 6 * (weights * keys.numel() + sum(widths) * pairs)


def measured_peak(device: torch.device) -> float:
    """TFLOP/s, of one large matmul in the dtype that training computes in."""
    size, dtype = (1024, torch.float32) if device.type == "cpu" else (8192, torch.bfloat16)
    matrix = torch.full((size, size), 1 / size, dtype=dtype, device=device)
    return 2 * math.pow(size, 3) / min(timeit.repeat(lambda: (matrix @ matrix)[0, 0].item(), number=1, repeat=4)) / 1e12
