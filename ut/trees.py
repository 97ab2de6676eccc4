"""Samples that share prefixes, and what a model must give for them."""

import random

import torch
from torch.nn.functional import cross_entropy

from ut import models


def random_tree(seed, count=6, longest=7):
    """Each document continues an earlier one from any of its tokens, or starts anew. Some are copies or prefixes."""
    rng, documents = random.Random(seed), []
    for _ in range(count):
        earlier = rng.choice(documents) if documents and rng.random() < 0.85 else []
        kept = earlier[: rng.choice([len(earlier), rng.randint(0, len(earlier))])]
        added = rng.randint(not kept, longest) + 4 * (not documents)
        documents.append(kept + [rng.randrange(3, models.VOCAB - 8) for _ in range(added)])
    rng.shuffle(documents)
    return documents


def samples_of(documents, seed=0):
    """The copies of a token differ in whether they have a label, and in its weight."""
    generator, samples = torch.Generator().manual_seed(seed), []
    for document in documents:
        ids = torch.tensor([document])
        labels = ids.masked_fill(torch.rand(ids.shape, generator=generator) < 0.3, -100)
        samples.append(
            {"input_ids": ids, "labels": labels, "loss_weights": torch.randn(ids.shape, generator=generator)}
        )
    return samples


def reference(eager, samples):
    """The weighted loss and its gradients, and each token's log-probability, from each sample alone."""
    eager.zero_grad()
    total, count, log_probs = 0, 0, []
    for sample in samples:
        inputs = {name: value for name, value in sample.items() if name not in ("labels", "loss_weights")}
        logits = eager(**inputs, attention_mask=torch.ones_like(sample["input_ids"]), use_cache=False).logits
        targets = sample["labels"][0, 1:]
        losses = cross_entropy(logits[0, :-1], targets, reduction="none")
        total += (losses * sample["loss_weights"][0, 1:] if "loss_weights" in sample else losses).sum()
        count += int((targets != -100).sum())
        log_probs += [-losses.detach(), torch.zeros(1)]
    (total / count).backward()
    return (total.detach() / count, models.gradients(eager)), torch.cat(log_probs)[None]
