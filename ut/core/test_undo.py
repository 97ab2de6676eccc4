"""Undoing a patch that has changed one target more than once."""

from mm_fsdp_ops.core.patching import Patch, PatchManager


def test_a_target_that_was_set_twice_gets_its_first_value_back(caplog):
    target = {"old": "original"}

    def install(editor):
        for value in "first", "second":
            editor.set(target, "old", value)
            editor.set(target, "new", value)

    with PatchManager().apply([Patch("twice", install)]):
        assert target == {"old": "second", "new": "second"}
    assert target == {"old": "original"}
    assert not caplog.records
