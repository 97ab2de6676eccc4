"""Counts a step's work, for MFU: the share of a device's peak rate that goes into the model's own matmuls."""

import math
import timeit
from typing import Any

import torch

from mm_fsdp_ops.bench.fit.shape import expert_counts, layer_windows, size_of


def of_batch(model: Any, batch: dict[str, torch.Tensor]) -> float:
    """Forward and backward. Recomputation, masked pairs, recurrent layers' states and vision towers do not count.

    It is 0 for a model whose sizes it cannot read. Where layers differ in a size, the least counts.
    """
    config, head = model.config.get_text_config(), model.get_output_embeddings()
    experts, picks = expert_counts(config)
    layers, heads = size_of(config, "num_hidden_layers"), size_of(config, "num_attention_heads")
    if head is None or not (layers and heads) or bool(experts) != bool(picks):
        return 0
    decoder = model.get_decoder() if hasattr(model, "get_decoder") else model
    unused = {head.weight, *(module.weight for module in decoder.modules() if isinstance(module, torch.nn.Embedding))}
    matrices = (
        (name, weight) for name, weight in decoder.named_parameters() if weight.ndim > 1 and weight not in unused
    )
    weights = head.weight.numel()
    for name, weight in matrices:
        is_routed = experts and (".experts." in name or (weight.ndim == 3 and len(weight) == experts))
        weights += weight.numel() * (picks / experts if is_routed else 1)

    positions = batch["position_ids"][0] if batch["position_ids"].ndim == 3 else batch["position_ids"]
    keys = positions - positions.min() + 1  # That each query sees, if there is no window.
    windows = layer_windows(config, layers)
    pairs = sum(int((keys if window is None else keys.clamp(max=window)).sum()) for window in windows)
    widths = (
        heads * size_of(config, name, "head_dim") or size_of(config, "hidden_size")
        for name in ("qk_head_dim", "v_head_dim")
    )
    return 6 * (weights * keys.numel() + sum(widths) * pairs)


def measured_peak(device: torch.device) -> float:
    """TFLOP/s, of one large matmul in the dtype that training computes in."""
    size, dtype = (1024, torch.float32) if device.type == "cpu" else (8192, torch.bfloat16)
    matrix = torch.full((size, size), 1 / size, dtype=dtype, device=device)
    return 2 * math.pow(size, 3) / min(timeit.repeat(lambda: (matrix @ matrix)[0, 0].item(), number=1, repeat=4)) / 1e12
