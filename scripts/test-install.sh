#!/usr/bin/env bash
# Installs the last commit as a wheel (built from its sdist) and by git URL, each in a clean venv outside the checkout,
# and runs `verify` and an example from there.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone -q "$root" clone
"${PYTHON:-python3}" -m venv tools
tools/bin/pip install -qq build
tools/bin/python -m build --outdir dist clone >/dev/null
mv clone/examples . && rm -rf clone

for source in dist/*.whl "git+file://$root"; do
    echo "== $source"
    "${PYTHON:-python3}" -m venv --clear venv
    venv/bin/pip install -qq "${MM_PINS:-torch==2.13.0}" "$source"
    venv/bin/mm-fsdp-ops verify
    venv/bin/python examples/finetune.py --ring 2 --steps 1 --tokens 64
done
