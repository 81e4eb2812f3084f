"""``ckptguard run`` with several jobs."""

import json
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from engine_runs import GROW, small_checkpoint
from guard_projects import write

from pytest_ckptguard.session import progress
from pytest_ckptguard.support import capacity

pytest.importorskip("safetensors")

# Each load is noted, and lasts long enough for a second worker to take its share.
ZOO = """
    import json, os, pathlib, time
    from safetensors.numpy import load_file

    def load(folder):
        mine = pathlib.Path(f"busy-{os.getpid()}")
        mine.touch()
        time.sleep(0.02)
        is_alone = len(list(pathlib.Path().glob("busy-*"))) == 1
        mine.unlink()
        weights = load_file(folder / "model.safetensors")
        shapes = {name: tensor.shape for name, tensor in weights.items()}
        with open("loads.log", "a") as log:
            print(os.getpid(), shapes, file=log)
        REACTION
        assert shapes["embed.weight"][0] == 37
        return weights["embed.weight"]
"""


def run(folder, reaction, *flags):
    write(folder, {"zoo.py": ZOO.replace("REACTION", reaction), "loads.log": ""})
    if not (folder / "model").exists():
        small_checkpoint().write(folder / "model")
    command = [sys.executable, "-m", "pytest_ckptguard", "run", "model", "--loader=zoo:load", "--report=out.json"]
    done = subprocess.run([*command, "--group=tensor-shape", *flags], cwd=folder, capture_output=True, text=True)
    cases = json.loads((folder / "out.json").read_bytes())["cases"]
    loads = [line.split(" ", 1) for line in (folder / "loads.log").read_text().splitlines()]
    return SimpleNamespace(status=done.returncode, output=done.stdout, cases=cases, loads=loads)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return run(tmp_path_factory.mktemp("alone"), "pass", "--jobs=1", "--mode=normal")


def outline(result):
    return [(case["case"], case["verdict"]) for case in result.cases if case["mode"] == "normal"]


def test_one_group_is_shared_out_with_the_same_verdicts(tmp_path, alone):
    shared = run(tmp_path, "pass", "--jobs=2", "--mode=normal")
    assert shared.cases == alone.cases
    assert {case["verdict"] for case in shared.cases} == {"assert", "accepted", "unused"}
    embeddings = [(pid, shapes) for pid, shapes in shared.loads if "'embed.weight': (37, 16)" not in shapes]
    valid = alone.loads[0][1]
    assert len({pid for pid, shapes in shared.loads if shapes != valid}) == 2
    assert len(embeddings) == len({shapes for _, shapes in embeddings})
    assert "one job" not in shared.output


def test_the_first_harmful_gap_comes_before_the_summary(alone):
    assert alone.output.count("first harmful gap") == 1
    assert f"first harmful gap: assert: {GROW}" in alone.output.partition("== ckptguard ==")[0]


def test_a_crash_counts_only_if_it_recurs_alone(tmp_path, alone):
    once = "shapes['embed.weight'] == (36, 16) and not os.path.exists('died') and not os.mkdir('died')"
    reaction = f"if shapes['embed.weight'] == (38, 16) or ({once}): os._exit(9)"
    shared = run(tmp_path, reaction, "--jobs=2", "--mode=normal")
    assert (tmp_path / "died").exists()
    assert set(outline(shared)) - set(outline(alone)) == {(GROW, "crashed")}
    assert sum("(38, 16)" in shapes for _, shapes in shared.loads) == 2


def test_where_controls_fail_side_by_side_the_run_goes_on_with_one_job(tmp_path, alone):
    shared = run(tmp_path, "if not is_alone: raise ValueError('the device is busy')", "--jobs=2")
    assert "the device is busy" in shared.output
    assert "goes on with one job" in shared.output
    assert outline(shared) == outline(alone)
    assert {case["verdict"] for case in shared.cases if case["mode"] == "optimized"} == {"accepted", "unused"}


def test_a_fixed_path_is_noticed_even_where_controls_alone_can_share_it(tmp_path, alone):
    stage = "mine.write_bytes((folder / 'model.safetensors').read_bytes()); mine.replace('staged'); time.sleep(0.2)"
    read = "weights = load_file('staged'); shapes = {name: tensor.shape for name, tensor in weights.items()}"
    shared = run(tmp_path, f"{stage}; {read}", "--jobs=2", "--mode=normal")
    assert "goes on with one job" in shared.output
    assert outline(shared) == outline(alone)


def test_a_file_that_every_load_writes_is_noticed_before_any_case(tmp_path, alone):
    shared = run(tmp_path, "pathlib.Path('staged').write_text('x')", "--jobs=2", "--mode=normal")
    assert "staged, so the run goes on with one job" in " ".join(shared.output.split())
    assert outline(shared) == outline(alone)


def test_a_crash_that_leaves_the_loader_broken_is_named(tmp_path):
    reaction = "os.mkdir('lock'); shapes['embed.weight'] == (38, 16) and os._exit(9); os.rmdir('lock')"
    output = " ".join(run(tmp_path, reaction, "--jobs=1", "--mode=normal").output.split())
    assert f"does not load since the load of {GROW}, in which the process exited" in output


def test_a_system_error_outside_the_checkpoint_counts_only_if_it_recurs_alone(tmp_path, alone):
    once = "shapes['embed.weight'] == (38, 16) and not os.path.exists('met') and not os.mkdir('met')"
    shared = run(tmp_path, f"if {once}: os.rename('taken', 'other')", "--jobs=2", "--mode=normal")
    assert (tmp_path / "met").exists()
    assert outline(shared) == outline(alone)


def test_a_control_that_fails_alone_too_is_not_blamed_on_the_workers(tmp_path):
    shared = run(tmp_path, "raise ValueError('another model')", "--jobs=2")
    assert ("another model" in shared.output, "one job" in shared.output, shared.cases) == (True, False, [])
    assert len({pid for pid, _ in shared.loads}) == 2
    assert "permanent test" not in shared.output


@pytest.mark.parametrize(("reaction", "words"), [("raise KeyError('lm_head')", "lm_head"), ("os._exit(9)", "code 9")])
def test_the_run_stops_at_once_where_the_control_does_not_load(tmp_path, reaction, words):
    stopped = run(tmp_path, reaction, "--jobs=1", "--group=file", "--group=config")
    error, _, rest = stopped.output.partition("Not checked")
    assert words in " ".join(error.split())
    assert "every case" in rest
    assert "permanent test" not in rest
    assert (stopped.status, len(stopped.loads)) == (1, 2)


def test_a_log_gets_the_time_left_at_growing_intervals(pytestconfig, monkeypatch):
    now, lines = [time.monotonic()], []
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(progress, "spec_of", lambda item: SimpleNamespace(group="file"))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: False)
    shown = progress.RunProgress(pytestconfig)
    monkeypatch.setattr(shown, "say", lines.append)
    shown.expect({"first": 10, "second": 30})
    for number, seconds in enumerate([4, 4, 20, 4, 4, 4, 4, 4, 4, 4]):  # the third load waits for an import
        now[0] += seconds
        shown.advance("first", [f"file/{number}", "the valid checkpoint"], "")
    assert lines == ["6 of 40 cases, about 2 min left"]
    for number in range(20):
        now[0] += 4
        shown.advance("second", [f"file/{number}"], "")
    assert lines[1:] == ["24 of 40 cases, about 64 s left"]


@pytest.mark.parametrize(
    ("limits", "jobs"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000", "memory.max": "max"}, 8),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ({"memory.max": "4500"}, 4),
        ({"memory.max": "10"}, 1),
    ],
)
def test_the_default_jobs_fit_a_containers_limits(tmp_path, monkeypatch, limits, jobs):
    write(tmp_path, limits)
    monkeypatch.setattr(capacity, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    assert capacity.default_jobs(1000) == jobs
