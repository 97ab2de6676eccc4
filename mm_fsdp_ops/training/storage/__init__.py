"""A model on disk: loading, checkpoints and export. No rank ever holds the whole of it."""
