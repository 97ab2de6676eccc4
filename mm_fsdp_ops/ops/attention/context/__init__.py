"""Attention across the ranks that share a sequence: Ulysses, the ring, and their hybrid."""
