"""What the tests of `fuse_model` share."""

import torch

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.verification import assert_close
from ut import models

DOCUMENTS = models.documents([9, 4, 14])


def noisy(model):
    """Norms' weights start as ones, which would hide a wrong variant."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * torch.randn(weight.shape, generator=generator) * (weight.dim() == 1)
    return model.train()


def build(family, implementation="flash_attention_2", **overrides):
    return noisy(models.build(family, implementation, **overrides))


def step(model, batch=None):
    model.zero_grad()
    torch.manual_seed(0)
    output = model(**mm.shard_batch(models.packed(DOCUMENTS) if batch is None else batch))
    output.loss.backward()
    return output.loss.detach(), models.gradients(model)


def assert_same(actual, expected, tolerance=1e-4):
    assert_close(actual[0], expected[0], tolerance, "loss")
    models.assert_same_gradients(actual[1], expected[1], tolerance)


def rows(handle, verdict):
    """The operators that the printed report has under `swapped` or `left`."""
    return {line.split()[0] for line in str(handle).splitlines() if line.split()[1] == verdict}
