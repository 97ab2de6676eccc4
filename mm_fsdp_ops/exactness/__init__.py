"""Finds out once whether a model is exact on packed and sharded batches, and refuses the batches on which it is not.

`guard.py` decides when to check. `checker.py` runs the check, and leaves a `Verdict` from `verdict.py`.
"""
