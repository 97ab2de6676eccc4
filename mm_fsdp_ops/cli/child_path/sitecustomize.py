"""Python imports this at startup in each process below `mm-fsdp-ops run`, which puts its folder on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys


def _join_the_run() -> None:
    from mm_fsdp_ops.cli.run_setup import join_parent

    join_parent()


def _run_the_hidden_sitecustomize() -> None:
    """Python imports only the first module of this name on its path."""
    here = os.path.dirname(__file__)
    spec = importlib.machinery.PathFinder.find_spec(__name__, [folder for folder in sys.path if folder != here])
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


if __name__ == "sitecustomize":
    try:
        _run_the_hidden_sitecustomize()
    finally:
        if importlib.util.find_spec("mm_fsdp_ops") is not None:  # A child may be the Python of another environment.
            from mm_fsdp_ops.core.imports import after_import

            after_import("transformers", _join_the_run)
