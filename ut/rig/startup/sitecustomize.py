"""Python imports this at startup, since the rig puts its folder on PYTHONPATH. It waits for torch_npu's import."""

import importlib.machinery
import os
import sys
from types import ModuleType
from typing import Any


class Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        from unittest import mock

        with mock.patch.dict(os.environ, TORCH_DEVICE_BACKEND_AUTOLOAD="0"):  # Or torch would import torch_npu again.
            import torch

        # PyPI has most releases of torch only as CUDA builds, which torch_npu refuses even if there is no GPU.
        stock = torch._C._get_accelerator
        if stock().type == "cuda":
            torch._C._get_accelerator = lambda *_: torch.device("cpu") if stock().type == "cuda" else stock()
        super().exec_module(module)
        torch._C._get_accelerator = stock

        from ut.rig import values

        values.install()


class Finder:
    @staticmethod
    def find_spec(name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name) if name == "torch_npu" else None
        if spec is not None:
            spec.loader = Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, Finder)
