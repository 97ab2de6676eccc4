"""One file for each kernel family, behind `protocol.Kernel`. `registry` chooses among them."""
