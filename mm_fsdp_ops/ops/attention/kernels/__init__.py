"""One file for each family of attention kernels. `interface.py` says what they all provide."""
