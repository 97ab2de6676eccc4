"""Document lengths to measure on."""

import numpy as np

MIXES = {"short": (6.0, 1.0), "mixed": (7.0, 1.6), "long": (9.5, 1.0)}
"""The mean and deviation of the lengths' logarithm."""
SHORTEST = 8


def sample_lengths(mu: float, sigma: float, tokens: int, seed: int) -> list[int]:
    """Log-normal lengths that fill a row, the last one cut to fit."""
    rng, lengths = np.random.default_rng(seed), []
    while tokens:
        lengths.append(min(max(int(rng.lognormal(mu, sigma)), SHORTEST), tokens))
        tokens -= lengths[-1]
    return lengths
