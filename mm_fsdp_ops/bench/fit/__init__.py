"""Tells whether a training job fits its devices, and how best to run it, from a model's config alone."""
