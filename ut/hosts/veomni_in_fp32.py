"""Importing this makes verl's VeOmni engine train in fp32 with SGD. It offers only bf16, which would hide an error."""

import functools

import torch
from verl.workers.engine.veomni import transformer_impl


def _build_sgd(engine, module):
    return torch.optim.SGD(module.parameters(), lr=engine.optimizer_config.lr)


transformer_impl.MixedPrecisionConfig = functools.partial(transformer_impl.MixedPrecisionConfig, param_dtype="float32")
transformer_impl.VeOmniEngine._autocast_dtype = torch.float32
transformer_impl.VeOmniEngine._build_optimizer = _build_sgd
