"""The transformers patch as a whole."""

import subprocess
import sys
import types
from unittest import mock

import pytest
import torch
import transformers
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, PreTrainedModel

import mm_fsdp_ops as mm
from mm_fsdp_ops.core.devices import default_device
from mm_fsdp_ops.ops.attention import OPERATOR
from ut import models


def snapshot():
    registries = dict(ALL_ATTENTION_FUNCTIONS), dict(ALL_MASK_ATTENTION_FUNCTIONS)
    return *registries, PreTrainedModel._check_and_adjust_attn_implementation, transformers.LlamaModel.forward


def test_undo_restores_everything_and_a_repeat_changes_nothing():
    before = snapshot()
    with mm.apply_transformers_attention_patch():
        during = snapshot()
        assert ALL_ATTENTION_FUNCTIONS["flash_attention_4"] is mm.flash_attention_forward
        with mm.apply_transformers_attention_patch():
            models.build("llama")
        assert snapshot() == during != before
        with pytest.raises(mm.PatchError, match="undo"):
            mm.apply_transformers_attention_patch("npu-emulated")
    assert snapshot() == before


def test_a_target_that_another_library_replaces_is_reported_and_left_to_it(monkeypatch, caplog):
    stock, masks = ALL_ATTENTION_FUNCTIONS["flash_attention_2"], []

    def theirs(module, query, key, value, attention_mask, **kwargs):
        masks.append(attention_mask)
        return query.transpose(1, 2), None

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "flash_attention_2", stock)
    with mm.apply_transformers_attention_patch():
        model = models.build("llama")
        transformers.AttentionInterface.register("flash_attention_2", theirs)
        assert [x for status in mm.patch_status() for x in status.replaced] == [
            "ALL_ATTENTION_FUNCTIONS['flash_attention_2']"
        ]
        with pytest.raises(mm.PatchError, match="Another library replaced"):
            mm.apply_transformers_attention_patch()
        model(torch.tensor([[0, 5]]), attention_mask=torch.tensor([[0, 1]]))
    assert masks[0].tolist() == [[False, True]]
    assert "has taken over flash_attention_2" in caplog.text
    assert ALL_ATTENTION_FUNCTIONS["flash_attention_2"] is theirs


def test_a_private_hook_that_moved_is_named(monkeypatch):
    before = dict(ALL_ATTENTION_FUNCTIONS)
    monkeypatch.delattr(PreTrainedModel, "_check_and_adjust_attn_implementation")
    with pytest.raises(mm.PatchError, match="_check_and_adjust_attn_implementation is missing"):
        mm.apply_transformers_attention_patch()
    assert dict(ALL_ATTENTION_FUNCTIONS) == before


@pytest.mark.parametrize("veomni_comes_first", [True, False])
def test_veomnis_names_run_our_attention_until_the_patch_is_undone(veomni_comes_first):
    name = "veomni_flash_attention_2_with_sp"
    with mock.patch.dict(ALL_ATTENTION_FUNCTIONS._global_mapping):
        if veomni_comes_first:
            ALL_ATTENTION_FUNCTIONS.register(name, print)
        with mm.apply_transformers_attention_patch():
            if not veomni_comes_first:
                ALL_ATTENTION_FUNCTIONS.register(name, print)
            with mm.record_routes() as routes:
                models.build("llama", name)(torch.tensor([[5, 6, 7]]))
            assert routes
        assert ALL_ATTENTION_FUNCTIONS[name] is print


def test_resolve_attn_implementation(caplog):
    with caplog.at_level("INFO", "mm_fsdp_ops"):
        names = [mm.resolve_attn_implementation(name) for name in ("flash_attention_2", "sdpa", "flash_attention_2")]
    assert names == ["mm_flash_attention_2_with_sp", "sdpa", "mm_flash_attention_2_with_sp"]
    assert len(caplog.records) == 1


@pytest.mark.parametrize(
    ("backend", "error", "message"),
    [
        ("cuda", mm.InputError, "Unknown backend 'cuda'"),
        ("npu", mm.UnsupportedError, "Install the torch_npu"),
        ("flash-attn", mm.UnsupportedError, "backend='torch'"),
    ],
)
def test_a_backend_that_cannot_run_fails_at_once(monkeypatch, backend, error, message):
    for module in "torch_npu", "flash_attn", "flash_attn_interface":
        monkeypatch.setitem(sys.modules, module, None)
    OPERATOR._loaded.clear()
    with pytest.raises(error, match=message):
        mm.apply_transformers_attention_patch(backend)


def test_a_broken_cann_is_named_and_does_not_stop_other_platforms(monkeypatch, tmp_path):
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch_npu", raising=False)
    OPERATOR._loaded.clear()
    with pytest.raises(mm.UnsupportedError, match=r"libhccl\.so.*set_env\.sh"):
        mm.apply_transformers_attention_patch("npu")
    assert default_device().type != "npu"


def test_importing_loads_no_torch():
    program = "import sys, mm_fsdp_ops as mm; mm.InputError; sys.exit(bool({'torch', 'numpy'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0


def test_every_public_name_exists_and_the_errors_share_a_base():
    assert all(isinstance(getattr(mm, name), types.ModuleType) or callable(getattr(mm, name)) for name in mm.__all__)
    assert issubclass(mm.InputError, ValueError)
    assert all(issubclass(error, mm.MMError) for error in (mm.InputError, mm.UnsupportedError, mm.PatchError))
