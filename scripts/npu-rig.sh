#!/usr/bin/env bash
# Sets up, then runs any command on the real torch_npu, with no device. Try --help.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
# As a path, so that the command keeps its working folder and no ut/ there stands in for ours.
exec python -c 'import runpy, sys; sys.path[0] = sys.argv.pop(1); runpy.run_module("ut.rig", run_name="__main__")' "$root" "$@"
