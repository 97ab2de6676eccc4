"""The folder that `run` puts on PYTHONPATH. Every module in it is visible to the children, so it has only one."""
