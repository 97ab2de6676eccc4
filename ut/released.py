"""Describes the interface of whichever mm_fsdp_ops is importable. `python ut/released.py` prints it as JSON."""

import argparse
import inspect
import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import mm_fsdp_ops as mm
from mm_fsdp_ops.cli import commands

EXAMPLES = Path(mm.__file__).parents[1] / "examples"


def signatures():
    """For each public name, its parameters as `name=default`, with `*` before the keyword-only ones."""
    public = {name: getattr(mm, name) for name in mm.__all__ if name != "emulator"}
    public |= {f"emulator.{name}": getattr(mm.emulator, name) for name in mm.emulator.__all__}
    return {name: _parameters(x) for name, x in public.items() if not name.endswith("Error")}


def _parameters(function):
    found = inspect.signature(function).parameters.values()
    bare = inspect.Signature([x.replace(annotation=x.empty) for x in found])
    return str(bare)[1:-1]


def command_flags():
    def described(x):
        default = x.default if isinstance(x.default, str | int | float) and not getattr(x, "is_flag", False) else None
        return _flag(x.opts[0], default, getattr(x.type, "choices", None), x.required)

    return {name: [described(x) for x in command.params] for name, command in commands.commands.items()}


class _Parsed(Exception):
    pass


def _stop(parser, *_):
    raise _Parsed(parser)


def example_flags():
    found = {}
    for name in "finetune.py", "finetune_vl.py", "trainer.py", "dpo.py", "moe.py":
        with mock.patch.object(argparse.ArgumentParser, "parse_args", _stop):
            sys.path.insert(0, str(EXAMPLES))
            try:
                runpy.run_path(str(EXAMPLES / name), run_name="__main__")
            except _Parsed as stop:
                actions = stop.args[0]._actions[1:]
            finally:
                sys.path.pop(0)
        found[name] = [
            _flag(x.option_strings[0], None if x.default is False else x.default, x.choices, x.required)
            for x in actions
        ]
    return found


def _flag(name, default, choices, required):
    """The name, then `=default`, then `!` if it is required, and then each choice after a space."""
    return " ".join([name + (f"={default}" if default is not None else "") + "!" * bool(required), *(choices or ())])


if __name__ == "__main__":
    print(json.dumps({"signatures": signatures(), "flags": command_flags() | example_flags()}, indent=1))
