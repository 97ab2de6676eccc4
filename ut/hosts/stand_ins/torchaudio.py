"""LLaMA-Factory imports torchaudio at its top, and needs none of it for text. No build fits the CPU torch."""
