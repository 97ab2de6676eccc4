"""Counts a step's work, for MFU: the share of a device's peak rate that goes into the model's own matmuls."""

import math
import timeit
from typing import Any

import torch


def of_batch(model: Any, batch: dict[str, torch.Tensor]) -> float:
    """Forward and backward. Recomputation, masked pairs, recurrent layers' states and vision towers do not count."""
    config, head = model.config.get_text_config(), model.get_output_embeddings()
    experts = max(getattr(config, name, 0) or 0 for name in ("num_experts", "num_local_experts", "n_routed_experts"))
    share = config.num_experts_per_tok / experts if experts else 1
    decoder = model.get_decoder() if hasattr(model, "get_decoder") else model
    unused = {head.weight, *(x.weight for x in decoder.modules() if isinstance(x, torch.nn.Embedding))}
    matrices = ((name, x) for name, x in decoder.named_parameters() if x.ndim > 1 and x not in unused)
    weights = head.weight.numel() + sum(x.numel() * (share if ".experts." in name else 1) for name, x in matrices)

    positions = batch["position_ids"][0] if batch["position_ids"].ndim == 3 else batch["position_ids"]
    keys = positions - positions.min() + 1  # That each query sees, if there is no window.
    window = getattr(config, "sliding_window", None) or int(keys.max())
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    seen = {"sliding_attention": int(keys.clamp(max=window).sum()), "linear_attention": 0}
    pairs = sum(seen.get(kind, int(keys.sum())) for kind in kinds)
    width = config.num_attention_heads * (getattr(config, "head_dim", 0) or 0) or config.hidden_size
    return 6 * weights * keys.numel() + 12 * width * pairs


def measured_peak(device: torch.device) -> float:
    """TFLOP/s, of one large matmul in the dtype that training computes in."""
    size, dtype = (1024, torch.float32) if device.type == "cpu" else (8192, torch.bfloat16)
    matrix = torch.full((size, size), 1 / size, dtype=dtype, device=device)
    return 2 * math.pow(size, 3) / min(timeit.repeat(lambda: (matrix @ matrix)[0, 0].item(), number=1, repeat=4)) / 1e12
