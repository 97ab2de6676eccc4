"""The kernels that attend to picked keys. `interface.py` says what one is."""
