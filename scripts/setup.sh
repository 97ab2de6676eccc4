# Sourced by the other scripts. Makes .venv with this checkout installed, once, and puts it on PATH.
# The venv sees the packages of the Python that made it, so a cluster's torch and torch_npu are used as they are.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${MM_VENV:-$root/.venv}
if ! cmp -s "$root/pyproject.toml" "$venv/installed.toml"; then
    echo "Setting up $venv" >&2
    base=$(command -v "${PYTHON:-python3}")
    [ -x "$venv/bin/python" ] || "$base" -m venv "$venv"
    # --system-site-packages would miss the packages of an active venv.
    "$base" -c 'import site; print(*(f"import site; site.addsitedir({x!r})" for x in site.getsitepackages()), sep="\n")' \
        >"$(echo "$venv"/lib/python*/site-packages)/base.pth"
    "$venv/bin/python" -m pip show -qq torch || "$venv/bin/python" -m pip install -qq "torch==${MM_TORCH:-2.13.0}"
    "$venv/bin/python" -m pip install -qq -e "$root[dev]"
    cp "$root/pyproject.toml" "$venv/installed.toml"
fi
export PATH="$venv/bin:$PATH"
