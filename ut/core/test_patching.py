"""The patch manager."""

import pytest

import mm_fsdp_ops as mm
from mm_fsdp_ops.core.patching import Patch, PatchManager


def setter(target, name, requires=(), settings=None):
    return Patch(name, lambda editor: editor.set(target, name, len(target)), requires, settings)


def test_patches_apply_in_order_and_undo_with_their_dependents():
    manager, target = PatchManager(), {}
    first = manager.apply([setter(target, "a"), setter(target, "b", ("a",))])
    manager.apply([setter(target, "c", ("b",)), setter(target, "d")])
    assert (target["a"], target["b"]) == (0, 1)
    first.undo()
    assert [status.name for status in manager.status()] == list(target) == ["d"]


def test_all_or_nothing():
    broken = Patch("x", lambda editor: editor.wrap("json:JSONDecoder.gone", id), ("a",))
    manager, target = PatchManager(), {"a": "original"}
    with pytest.raises(mm.PatchError, match=r"json:JSONDecoder\.gone is missing"):
        manager.apply([setter(target, "a"), broken])
    assert (target, manager.status()) == ({"a": "original"}, [])


def test_a_stale_handle_leaves_a_later_application_alone():
    manager, target = PatchManager(), {}
    stale = manager.apply([setter(target, "a")])
    stale.undo()
    manager.apply([setter(target, "a")])
    stale.undo()
    assert "a" in target
