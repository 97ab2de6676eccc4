"""What the patch sets on a model for one forward ends with that forward."""

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.verification import assert_close
from mm_fsdp_ops.patches.transformers import checkpointing
from ut import models


def test_a_loss_function_of_ones_own_serves_every_step(patched):
    model, docs = models.build("llama"), models.documents([3, 5])
    stock = model.loss_function
    model.loss_function = lambda *args, **kwargs: 2 * stock(*args, **kwargs)
    expected, _ = models.expected("llama", docs)
    for _ in range(2):
        assert_close(model(**mm.shard_batch(models.packed(docs))).loss, 2 * expected, 1e-5)


def test_skipping_the_recompute_by_keyword_lasts_for_one_step(patched):
    model, docs = models.build("llama").train(), models.documents([3, 5])
    checkpointing.enable(model)
    for keywords, calls_per_layer in ({"skip_flash_attn_recompute": True}, 1), ({}, 2):
        model.zero_grad()
        with mm.record_routes() as routes:
            model(**mm.shard_batch(models.packed(docs)), **keywords).loss.backward()
        assert len(routes) == calls_per_layer * model.config.num_hidden_layers
        models.assert_same_gradients(models.gradients(model), models.expected("llama", docs)[1])
