"""Meshes, token placement, Ulysses, the ring and FSDP2. These know the kernel protocol, and no backend."""
