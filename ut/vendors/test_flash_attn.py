"""flash-attn 2's and 3's own Python interfaces, with only their C extensions replaced by the CPU stand-in."""

import os
import sys
import types

import pytest
import torch

import mm_fsdp_ops as mm
from mm_fsdp_ops.ops.attention.kernels import flash_attn
from mm_fsdp_ops.ops.attention.kernels.interface import AttentionSpec
from ut.ops.attention.kernels.flash_stand_in import check_everything, fill, flash
from ut.ranks import run_ranks
from ut.vendors.folder import FOLDER, MARKS, put_first
from ut.vendors.races import check_bare_contender

pytestmark = MARKS
RELEASES = sorted(path.name for path in FOLDER.glob("flash-attn/*")) if FOLDER else []
every_release = pytest.mark.parametrize("release", RELEASES or ["missing"])

# The extensions take their arguments by position. `_` must be None, 0 or False, and `-` does not change the result.
OFFSETS, LONGEST = "cu_seqlens_q cu_seqlens_k", "max_seqlen_q max_seqlen_k"
BAND, SAVED = "causal window_size_left window_size_right", "dout q k v out lse dq dk dv"
ORDERS = {
    2: {
        "fwd": [f"q k v _ _ dropout_p softmax_scale {BAND} softcap _ _"],
        "bwd": [f"{SAVED} _ dropout_p softmax_scale {BAND} softcap deterministic _ rng_state"],
        "varlen_fwd": [
            f"q k v _ {OFFSETS} _ _ _ _ {LONGEST} dropout_p softmax_scale _ {BAND} softcap _ _ {splits}"
            for splits in ("", "-")
        ],
        "varlen_bwd": [
            f"{SAVED} {OFFSETS} _ {LONGEST} dropout_p softmax_scale _ {BAND} softcap deterministic _ rng_state"
        ],
    },
    3: {
        "fwd": [
            f"q k v _ _ _ {OFFSETS} _ _ _ {LONGEST} {'_ ' * 8} softmax_scale {BAND} _ softcap - - - -",
            f"q k v _ _ _ _ {OFFSETS} _ _ _ {LONGEST} {'_ ' * 9} softmax_scale {BAND} _ softcap - _ - - -",
        ],
        "bwd": [
            f"{SAVED} {OFFSETS} _ _ {LONGEST} softmax_scale {BAND} {sink_tokens} softcap deterministic -"
            for sink_tokens in ("_", "")
        ],
    },
}


def entry_point(version, orders):
    def call(*values):
        (names,) = (order.split() for order in orders if len(order.split()) == len(values))
        assert not any(value for name, value in zip(names, values, strict=True) if name == "_")
        given = dict(zip(names, values, strict=True))
        # Nothing in C++ takes None for these.
        assert all(given[name] is not None for name in (*BAND.split(), "softmax_scale", "softcap"))
        if "dout" not in given:
            out, lse, seed = flash(given)
            last = torch.empty(0) if seed is None else seed
            return out.clone(), lse.clone(), torch.empty(0), last
        grads, row_sums = fill(given), torch.empty_like(given["lse"])
        return (*grads, row_sums) if version == 2 else (row_sums,) * 5

    return call


def import_release(release, version):
    """Only this version can be imported afterwards, and it sees a Hopper GPU."""
    put_first(FOLDER / "flash-attn" / release / ("hopper" if version == 3 else ""))
    for other in {2: ["flash_attn_interface", "flash_attn.cute"], 3: ["flash_attn"]}[version]:
        sys.modules[other] = None
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    functions = {name: entry_point(version, orders) for name, orders in ORDERS[version].items()}
    for name in f"flash_attn_{version}_cuda", "flash_attn_3", "flash_attn_3._C":
        sys.modules[name] = types.SimpleNamespace(**functions)
    vars(torch.ops.flash_attn_3).update(functions)


def _run(release, version):
    import_release(release, version)
    (kernel,) = flash_attn.load()
    assert kernel.name == f"flash-attn-{version}"
    for operator in vars(kernel.interface).values():
        if isinstance(operator, torch.library.CustomOpDef):
            operator.register_kernel("cpu", operator._init_fn)
    check_everything(kernel)
    check_bare_contender(kernel, dims=(16, 12))
    spec = AttentionSpec(torch.device("cuda"), torch.bfloat16, 4, 2, 64, 64, 16, deterministic=True)
    assert (kernel.gap(spec) is None) == (version == 2 or not release.startswith("2."))


@every_release
@pytest.mark.parametrize("version", [2, 3])
def test_results_match_the_oracle(release, version):
    run_ranks(1, _run, release, version, fresh=True)


def _with_triton(release):
    import_release(release, 2)
    os.environ["FLASH_ATTENTION_TRITON_AMD_ENABLE"] = "TRUE"
    for name in "flash_attn.flash_attn_triton_amd", "aiter.ops.triton._triton_kernels.flash_attn_triton_amd":
        sys.modules[name] = types.SimpleNamespace(interface_fa=None, flash_attn_2=None)
    with pytest.raises(mm.UnsupportedError, match="flash-attn-2: its Triton back end for ROCm"):
        flash_attn.load()


@every_release
def test_the_triton_back_end_for_rocm_is_refused(release):
    run_ranks(1, _with_triton, release, fresh=True)
