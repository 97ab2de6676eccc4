"""Finds a model's norms, rotary embeddings, MLPs and head by what they compute, and gives them fused forwards."""
