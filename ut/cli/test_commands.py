"""`doctor`, `run`, `plan` and `bench`."""

import json
import os
import re
import resource
import subprocess
import sys
from pathlib import Path

import pytest

import mm_fsdp_ops as mm
from mm_fsdp_ops.checks.ascend_versions import installed_cann, judge
from mm_fsdp_ops.cli.lengths import parse_lengths
from mm_fsdp_ops.ops.attention.races import single
from ut.commands import EXAMPLES, assert_refused, command

PNG = b"\x89PNG"
TINY = "--tokens", 256, "--repeats", 1, "--head-dim", 8, "--output", "b", "--json"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["verify", "--bogus"], "--bogus"),
        (["train"], "No such command"),
        (["run", "absent.py"], "does not exist"),
        (["verify", "--output", "absent/report"], "Cannot write"),
        (["plan", "--ranks", 2], "in one way"),
        (["plan", "--ranks", 2, "--file", "absent"], "does not exist"),
        (["plan", "--ranks", 2, "12", "x"], "'x' is not a token count"),
        (["plan", "--ranks", 2, "4,096"], "thousands separator"),
        (["plan", "--ranks", 2, "--heads", 9, "12"], "multiple of KV heads"),
        (["bench", "--replay", 8, "--tokens", 4], "two for each rank"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_file(tmp_path, arguments, cause):
    assert_refused(outcome := command(*arguments, folder=tmp_path), cause)
    assert outcome.status == 2
    assert not list(tmp_path.iterdir())


def cap_memory():
    """Leave the process 400 MB more than it has."""
    limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + 400 * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")


@needs_linux
@pytest.mark.parametrize(
    ("arguments", "cause", "status"),
    [
        ("plan 2147483647 --ranks 8", "at most 1073741824", 2),
        ("plan --file /dev/zero --ranks 8", "too long", 2),
        (f"plan 9 --ranks 8 --head-dim {10**30}", "<=4096", 2),
        ("plan 9 --ranks 8 --tflops nan", "--tflops is nan", 2),
        ("bench --tokens 4194304", "limit on cpu is 134217728", 2),
        ("bench --heads 4096 --head-dim 4096", "limit on cpu is 134217728", 2),
        ("bench --tokens 4194304 --head-dim 1", "scores", 2),
        ("bench --tokens 65536 --backend npu-emulated", "scores", 2),
        ("bench --tokens 4194304 --head-dim 1 --replay 512", "--replay x --tokens", 2),
        ("bench --tokens 524288", "ran out of memory", 1),
    ],
)
def test_a_size_that_is_too_large_gets_one_line(tmp_path, arguments, cause, status):
    assert_refused(outcome := command(*arguments.split(), folder=tmp_path, prepare=cap_memory), cause)
    assert outcome.status == status
    assert not list(tmp_path.iterdir())


@needs_linux
@pytest.mark.parametrize("ranks", [1, pytest.param(4096, marks=pytest.mark.slow)])
def test_a_plan_at_the_limit_needs_little_memory(tmp_path, ranks):
    outcome = command("plan", 2**30, "--ranks", ranks, "--output", "p", folder=tmp_path, prepare=cap_memory)
    assert outcome.status == 0
    assert (tmp_path / "p.png").read_bytes().startswith(PNG)


def doctor(*arguments, path=()):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*path, EXAMPLES.parent, *sys.path]))}
    done = subprocess.run(
        [sys.executable, "-m", "mm_fsdp_ops", "doctor", *arguments], env=environment, capture_output=True, text=True
    )
    return done.returncode, done.stdout


@pytest.mark.slow
def test_doctor_tells_requested_from_available_from_effective():
    status, out = doctor("--backend", "npu-emulated", "--json")
    report = json.loads(out)
    assert (status, report["problems"]) == (0, [])
    rows = {x["name"]: (x["requested"], x["available"], x["effective"]) for x in report["backends"]}
    assert (rows["npu-emulated"], rows["torch"]) == ((True, True, True), (False, True, False))
    assert [x["name"] for x in report["features"] if not x["available"]] == [
        "softcap",
        "4-D additive mask",
        "position bias",
    ]


@pytest.mark.slow
def test_doctor_survives_a_torch_npu_that_breaks_import_torch(tmp_path):
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    (info := tmp_path / "torch_npu-2.1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: torch_npu\nVersion: 2.1.0\n")
    (info / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    status, out = doctor(path=[tmp_path])
    assert status == 1
    assert "PROBLEM: torch_npu 2.1.0 needs torch 2.1.0" in out
    assert "PROBLEM: torch does not load: ImportError: libhccl.so" in out
    assert "set_env.sh" in out
    assert "sliding window" in out


@pytest.mark.slow
def test_doctor_names_the_variable_that_breaks_import_torch(monkeypatch):
    monkeypatch.setenv("TORCH_LOGS", "nonsense")
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", "expandable_segments:True")
    status, out = doctor()
    assert status == 1
    assert "It loads without TORCH_LOGS=nonsense. Correct or unset" in out


@pytest.mark.parametrize(
    ("versions", "matching"),
    [
        (("2.7.1+cpu", "2.7.1.post2", "8.5.0"), True),
        (("2.7.1", "2.7.1.post2", "8.5.1"), True),
        (("2.7.1", "2.7.1", "8.3.rc1"), True),
        (("2.7.1", "2.7.1", "8.3.RC2"), False),
        (("2.7.1", "2.7.1.post2", "9.0.0"), False),
        (("2.8.0", "2.7.1.post2", "8.5.0"), False),
        (("2.9.0", "2.9.0", None), False),
        (("2.7.1", "2.7.1.post99", "9.9.0"), None),
    ],
)
def test_matching_sets(versions, matching):
    assert judge(*versions)[0] is matching


def test_the_cann_version_comes_from_its_install_record(tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    assert installed_cann() is None
    (tmp_path / "aarch64-linux").mkdir()
    (tmp_path / "aarch64-linux/ascend_toolkit_install.info").write_text("innerversion=V100\nversion=8.5.0\n")
    assert installed_cann() == "8.5.0"


SCRIPT = """
import sys, torch, beside
from ut import models
models.build("llama", sys.argv[1])(torch.tensor([[3, 4]]))
print(sys.argv[2:], __name__)
sys.exit(int(sys.argv[-1]))
"""


def test_run_patches_an_unchanged_script_and_passes_on_its_arguments_and_status(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "beside.py").touch()
    outcome = command("run", "--strict", "train.py", "flash_attention_2", "--help", 3, folder=tmp_path)
    assert outcome == (3, "['--help', '3'] __main__\n", "")
    assert "no attention call" in command("run", "train.py", "sdpa", 0, folder=tmp_path).err


def test_plan_counts_traffic_and_recommends(tmp_path):
    (tmp_path / "lengths.txt").write_bytes(b"\xef\xbb\xbf4096\r\n\r\n4096\r\n")
    outcome = command("plan", "--file", "lengths.txt", "--ranks", 2, "--output", "p", "--json", folder=tmp_path)
    report = json.loads(outcome.out)
    assert report["recommended"] == {"ulysses_size": 1, "ring_size": 2}
    # Ulysses sends half of a rank's q, k, v and output, and of their gradients.
    expected = [(0, 0), (0, 4096 * (2 * 32 + 2 * 8) * 128 * 2)]
    assert [(x["ring_bytes"], x["ulysses_bytes"]) for x in report["splits"]] == expected
    assert (tmp_path / "p.png").read_bytes().startswith(PNG)

    hybrid = command("plan", 8192, "--ranks", 2, "--recurrent", 3, "--state", 4, 8, 16, "--json", folder=tmp_path)
    # A ring of 2 cuts the document twice, and Ulysses once. Each cut is crossed by a state or by its gradient.
    assert [layer["state_bytes"] for layer in json.loads(hybrid.out)["recurrent"]] == [2 * 2048, 2048]

    sparse = command("plan", 4096, 4096, "--ranks", 2, "--picks", 64, "--json", folder=tmp_path)
    assert [layer["fetched_bytes"] for layer in json.loads(sparse.out)["sparse"]] == [0, 0]  # A document for each rank.


@pytest.mark.parametrize(
    "text", ["137 2041 89", "137,2041, 89", "[137, 2041, 89]", "137\n\n2041\n89\n", '"137";2041;89']
)
def test_forms_of_lengths(text):
    assert parse_lengths(text, "") == [137, 2041, 89]


@pytest.mark.parametrize(
    "text", ["5,7,9", "100, 200", "100 200 300", "[100,200]", "5,7,900", "512,512,512,512", "16\t384", "16;384", "7 89"]
)
def test_lists_that_cannot_be_one_number(text):
    assert parse_lengths(text, "") == list(map(int, re.findall(r"\d+", text)))


@pytest.mark.parametrize(
    "text",
    [
        *("16,384", "262,144\n", "4,194,304", "134,217,728", "2,147,483,647", "1,31,072", '"16,384","512"'),
        *("16,384 512", "512, 16,384", "[16,384, 512]", "7;16,384;9", "16,384,\n512,\n"),
        *("16 384", "262 144", "4 194 304", "7; 16 384", "7\t16 384", "7\n100 200 300"),
        *("2\xa0041", "16\xa0384", "16\u202f384", "7 16\u2009384 9"),
    ],
)
def test_what_may_be_a_thousands_separator_is_refused(text):
    with pytest.raises(mm.InputError, match="thousands separator"):
        parse_lengths(text, "")


def test_arguments_are_never_read_as_one_number(tmp_path):
    assert json.loads(command("plan", 16, 384, "--ranks", 1, "--json", folder=tmp_path).out)["lengths"] == [16, 384]


def bench(tmp_path, *arguments, **options):
    outcome = command("bench", *TINY, *arguments, folder=tmp_path, **options)
    report = json.loads((tmp_path / "b.json").read_text())
    assert (report, report["format"]) == (json.loads(outcome.out), 1)
    assert (tmp_path / "b.png").read_bytes().startswith(PNG)
    return outcome.status, report, {row["contender"]: row for row in report["results"]}


def test_bench_races_the_ascend_layouts(tmp_path):
    status, report, rows = bench(tmp_path, "--workload", "equal", "--backend", "npu-emulated")
    assert status == 0
    assert "EMULATOR" in report["title"]
    assert {"ours", "bare TND", "bare BNSD", "bare BSND", "transformers sdpa"} <= {
        x for x in rows if "seconds" in rows[x]
    }


def ignore_the_boundaries():
    ours = single.ours
    single.ours = lambda workload: ours(workload, is_causal=True)


def test_bench_does_not_time_a_wrong_result(tmp_path):
    status, _, rows = bench(tmp_path, "--workload", "equal", prepare=ignore_the_boundaries)
    assert (status, rows["ours"]["status"], "seconds" in rows["ours"]) == (1, "wrong", False)


def test_bench_across_ranks_checks_every_scheme(tmp_path):
    status, _, rows = bench(tmp_path, "--workload", "equal", ranks=4)
    assert status == 0
    schemes = ["ours 1x4", "ours 2x2", "ours 4x1", "zigzag ring", "all-gather", "Ulysses"]
    assert [name for name, row in rows.items() if row.get("error", 1) < 1e-5] == schemes
    assert rows["ours 1x4"]["bytes_sent"] == 0


def test_a_replay_says_that_it_is_one(tmp_path):
    _, report, rows = bench(tmp_path, "--workload", "one", "--replay", 8)
    assert "REPLAY" in report["title"]
    assert [len(row["rank_seconds"]) for row in rows.values()] == [8, 8]
    assert all(row["seconds"] >= max(row["rank_seconds"]) for row in rows.values())


def test_a_replay_counts_the_waits_on_a_slow_link(tmp_path):
    _, _, rows = bench(tmp_path, "--workload", "one", "--replay", 4, "--ring-gbs", 1e-6)
    assert [row["waiting"] > 0.9 for row in rows.values()] == [True, True]
