#!/usr/bin/env bash
# Sets up, then runs the main example. Arguments go to examples/finetune.py; try --help.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
exec python "$root/examples/finetune.py" "$@"
