#!/usr/bin/env bash
# Runs the tests on the oldest supported torch and transformers, in a venv of their own. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
MM_VENV=$PWD/.venv-oldest MM_PINS="torch==2.7.1 transformers==4.57.3" exec scripts/test.sh "$@"
