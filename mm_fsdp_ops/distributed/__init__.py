"""Process groups, device meshes and collectives. Nothing here knows about tokens or models."""
