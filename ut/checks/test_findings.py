"""`verify` reports a fault that shows on one rank alone, or in the gradients alone."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from mm_fsdp_ops.checks import models, tiny_models, verify
from mm_fsdp_ops.ops.verification import Check, require
from ut.exactness.test_checker import ONLY_SHARDED, faulty
from ut.ranks import run_ranks


def _report():
    def wrong_on_the_last_rank():
        require(dist.get_rank() == 0, "wrong here")
        return 1e-6

    checks = [Check("", "wrong", wrong_on_the_last_rank), Check("", "close", lambda: (1e-7, 1e-5)[dist.get_rank()])]
    with mock.patch.object(verify, "_checks", return_value=checks):
        return verify.run("torch")


@pytest.mark.slow
def test_every_rank_reports_the_worst_ranks_result():
    for report in run_ranks(2, _report):
        wrong, close = report["checks"]
        assert not report["passed"]
        assert (wrong["passed"], wrong["problem"], wrong["rank"]) == (False, "wrong here", 1)
        assert (close["passed"], close["error"], close["rank"]) == (True, 1e-5, 1)


def test_a_right_loss_does_not_hide_a_wrong_gradient(patched):
    def load(implementation):
        model = tiny_models.subjects(on_device=False)["tiny Qwen3"].load(implementation)
        if implementation != "eager":
            model.model.layers[1].self_attn.v_proj.weight.register_hook(lambda grad: grad * 1.01)
        return model

    with pytest.raises(AssertionError, match=r"layers\.1\.self_attn\.v_proj\.weight: error 0\.01 exceeds"):
        models.compare_with_eager(tiny_models.Subject(load), torch.device("cpu"), emulated=False)


def _with_positions_from_the_length():
    def load(implementation):
        return faulty(ONLY_SHARDED["positions from the length"], implementation=implementation)

    with (
        mock.patch.object(models, "pretrained", return_value=tiny_models.Subject(load)),
        mock.patch.object(tiny_models, "subjects", return_value={}),
        mock.patch.object(verify.REGISTRY, "operators", ()),
    ):
        checks = verify.run("auto", "mine")["checks"]
    return {check["group"]: check["passed"] for check in checks if "mine" in check["name"]}


@pytest.mark.slow
def test_a_users_model_is_checked_on_every_split():
    expected = {"model": True, "check_model": True, "U x R = 1 x 2": False, "U x R = 2 x 1": False}
    assert run_ranks(2, _with_positions_from_the_length) == [expected] * 2
