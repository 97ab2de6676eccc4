# Sourced by the other scripts. Makes .venv with this checkout installed, once, and puts it on PATH.
# The venv sees the packages of the Python that made it, so a cluster's torch and torch_npu are used as they are.
# PYTHON is that Python, MM_VENV another place for the venv, and MM_PINS further requirements, such as torch==2.7.1.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${MM_VENV:-$root/.venv}
read -ra pins <<<"${MM_PINS:-}"
wanted=$(cat "$root/pyproject.toml" && echo "${MM_PINS:-}")
if [ "$wanted" != "$(cat "$venv/installed.txt" 2>/dev/null)" ]; then
    echo "Setting up $venv, which takes a minute or two" >&2
    if [ ! -x "$venv/bin/python" ]; then
        "${PYTHON:-python3}" -m venv "$venv"
        # --system-site-packages would miss the packages of an active venv.
        "${PYTHON:-python3}" -c 'import site
for folder in site.getsitepackages(): print(f"import site; site.addsitedir({folder!r})")' \
            >"$(echo "$venv"/lib/python*/site-packages)/base.pth"
    fi
    # With no torch at hand, take the newest one that the suite has run on.
    [[ ${MM_PINS:-} == *torch==* ]] || "$venv/bin/python" -m pip show -qq torch || pins+=(torch==2.13.0)
    # Likewise for the libraries that we hook, since a new release of either can move a hook.
    for pin in transformers==5.27.1 trl==1.21.0; do
        [[ ${MM_PINS:-} == *${pin%==*}==* ]] || "$venv/bin/python" -m pip show -qq "${pin%==*}" || pins+=("$pin")
    done
    "$venv/bin/python" -m pip install -qq -e "$root[dev]" "${pins[@]}"
    echo "$wanted" >"$venv/installed.txt"
fi
export PATH="$venv/bin:$PATH"
