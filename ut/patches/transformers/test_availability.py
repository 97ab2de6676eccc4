"""Who is told that flash attention is available."""

import importlib.util
import sys

import pytest
import transformers.utils

import mm_fsdp_ops as mm

pytestmark = pytest.mark.skipif(bool(importlib.util.find_spec("flash_attn")), reason="flash-attn is installed")

ASKS = """
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available

def ask(options=None):
    if options:
        return options.flash_attn  # As in LLaMA-Factory, where it is a setting and no package.
    return is_flash_attn_2_available(), is_flash_attn_3_available()
"""
IMPORTS = """
if is_flash_attn_2_available():
    from flash_attn import flash_attn_func
"""
IMPORTS_LATER = """
def attend():
    import flash_attn
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load_module(name, source):
        path = tmp_path / f"{name}.py"
        path.write_text(source)
        spec = importlib.util.spec_from_file_location(name, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, name, module)
        spec.loader.exec_module(module)
        return module

    return load_module


def test_a_tool_is_told_yes_while_the_patch_is_on_whenever_it_was_imported(load):
    stock = transformers.utils.is_flash_attn_2_available
    early = load("early_tool", ASKS)
    with mm.apply_transformers_attention_patch():
        late = load("late_tool", ASKS)
        assert early.ask() == late.ask() == (True, True)
    assert early.ask() == late.ask() == (False, False)
    assert transformers.utils.is_flash_attn_2_available is early.is_flash_attn_2_available is stock
    with mm.apply_transformers_attention_patch():
        assert early.ask() == late.ask() == (True, True)


def test_code_that_would_import_the_package_is_told_no(load):
    with mm.apply_transformers_attention_patch():
        assert load("imports", ASKS + IMPORTS).ask() == (False, False)
        assert load("imports_later", ASKS + IMPORTS_LATER).ask() == (False, False)
        assert load("transformers_modules.remote", ASKS).ask() == (False, False)
        exec(ASKS + IMPORTS, {})
        assert not transformers.modeling_flash_attention_utils.is_flash_attn_available()


def test_an_object_that_pretends_to_be_a_module_is_passed_over(load, monkeypatch):
    library = type("Lib", (), {"__slots__": (), "__class__": type(sys)})()  # As cffi's libraries do.
    monkeypatch.setitem(sys.modules, "a_library", library)
    with mm.apply_transformers_attention_patch():
        assert load("tool", ASKS).ask() == (True, True)
