#!/usr/bin/env bash
# Runs verl, VeOmni, LLaMA-Factory and ms-swift whole, from their released packages, in a venv of their own.
# Arguments go to pytest, in place of ut/hosts.
set -euo pipefail
cd "$(dirname "$0")/.."
export MM_VENV=${MM_HOSTS_VENV:-$PWD/.venv-hosts}
MM_PINS=$(grep -v '^#' ut/hosts/dependencies.txt | xargs)
source scripts/setup.sh
# Their own lists of dependencies contradict each other, and name GPU packages.
python -m pip install -qq --no-deps -r ut/hosts/trainers.txt
# ms-swift fails on the newest datasets that LLaMA-Factory accepts, so its tests put a later one in front.
[ -d "$MM_VENV/for-ms-swift" ] || python -m pip install -qq --no-deps --target "$MM_VENV/for-ms-swift" datasets==4.8.4
exec python -m pytest -n 2 --dist loadfile --slow "${@:-ut/hosts}"
