"""The GPU kit's runner, on small processes that misbehave, and the whole kit's rehearsal."""

import fcntl
import json
import os
import re
import subprocess
import sys
import tarfile
import time

import jax
import numpy as np
import pytest
from gpu_kit import comparisons, jobs, pack, plan
from gpu_kit.__main__ import offline_prefix, selected
from gpu_kit.runner import FINDINGS, LOG, RESULTS, Job, Runner

import moejax
from kernels_pallas.kernels import Kernels

HANG = "import time; time.sleep(600)"
FIND = (
    f"import os; os.write(os.open(os.environ['{FINDINGS}'], os.O_WRONLY), b'{{\"x\": 1}}\\n{{')\n"
)


def job(name, source="", timeout=60, needs=()):
    return Job(name, [sys.executable, "-S", "-c", source], timeout, needs)


def read(out):
    return {row["name"]: row for row in map(json.loads, (out / RESULTS).read_text().splitlines())}


@pytest.fixture
def run_jobs(tmp_path):
    def run_jobs(*jobs, seconds=120, at_once=1):
        Runner(tmp_path, tmp_path, os.environ).run(jobs, time.monotonic() + seconds, at_once)
        return read(tmp_path)

    return run_jobs


def statuses(results):
    return {name: row["status"] for name, row in results.items()}


def test_a_crash_costs_one_job_and_keeps_its_findings(run_jobs):
    results = run_jobs(
        job("crash", FIND + "os.kill(os.getpid(), 9)"),
        job("raise", "raise ValueError('a reason')"),
        Job("absent", ["./no-such-program"], 60),
        job("dependent", needs=["next", "crash"]),
        job("next"),
    )
    assert [*statuses(results).values()] == ["crashed", "failed", "failed", "ok", "skipped"]
    assert results["crash"]["findings"] == {"x": 1}
    assert results["raise"]["reason"] == "ValueError: a reason"


def test_a_hang_ends_at_its_limit_with_its_stack(run_jobs, tmp_path):
    results = run_jobs(job("hang", f"def stuck(): {HANG}\nstuck()", timeout=1), job("next"))
    assert statuses(results) == {"hang": "timeout", "next": "ok"}
    assert "in stuck" in (tmp_path / LOG).read_text()


def test_a_job_that_ignores_signals_is_killed_with_its_children(run_jobs, tmp_path, monkeypatch):
    monkeypatch.setattr("gpu_kit.runner.GRACE", 0.1)
    source = f"""import fcntl, os, signal
signal.signal(signal.SIGABRT, signal.SIG_IGN)
fcntl.flock(lock := open('../lock', 'w'), fcntl.LOCK_EX)
os.fork()
{HANG}"""
    assert statuses(run_jobs(job("deaf", source, timeout=1))) == {"deaf": "timeout"}
    with (tmp_path / "lock").open() as lock:
        for _ in range(100):
            try:
                return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.1)
    pytest.fail("a process of the job still holds its lock")


def test_the_deadline_stops_a_job_and_skips_the_rest(run_jobs):
    results = run_jobs(job("hang", HANG), job("late"), seconds=0.3)
    assert statuses(results) == {"hang": "timeout", "late": "skipped"}
    assert results["hang"]["reason"] == "stopped at the deadline"


def test_a_result_is_written_while_other_jobs_run(run_jobs):
    watch = f"""import os, time
while not os.path.exists('../{RESULTS}'): time.sleep(0.01)"""
    results = run_jobs(
        job("watch", watch), job("after", needs=["quick", "watch"]), job("quick"), at_once=2
    )
    assert [*statuses(results).items()] == [("quick", "ok"), ("watch", "ok"), ("after", "ok")]


def test_jobs_run_alone_by_default(run_jobs):
    alone = "import os, time; os.mkdir('../busy'); time.sleep(0.1); os.rmdir('../busy')"
    assert set(statuses(run_jobs(job("one", alone), job("two", alone))).values()) == {"ok"}


def test_a_flood_of_output_keeps_its_start_and_end(run_jobs, tmp_path):
    run_jobs(job("flood", "print('first', 'x' * 10**7, 'last')"))
    log = (tmp_path / LOG).read_text()
    assert "first" in log and "last" in log and len(log) < 200_000


def first_columns(page, heading):
    """Of the table whose heading starts so."""
    table = (pack.ROOT / "docs" / page).read_text().split(f"\n| {heading}")[1].split("\n\n")[0]
    return [row.split("|")[1:3] for row in table.splitlines()[2:]]


def test_the_plan_has_every_gate_and_baseline_of_the_manual():
    names = "".join(name for name, _ in first_columns("gates.md", "Name |"))
    assert {gate.partition(":")[0] for gate in plan.GATES} == set(re.findall(r"`(\w+)", names)) - {
        "FILE",
        "latency",
    }
    rows = first_columns("gpu.md", "`--baseline` |")
    recipes = {name: recipe for name, (recipe, *_) in plan.BASELINES.items()}
    assert recipes == {name.strip(" `"): recipe.strip(" `") for name, recipe in rows}


def test_a_selection_keeps_the_stores_that_it_needs(tmp_path):
    whole = plan.Plan(plan.FULL, ["python"], tmp_path, tmp_path)
    kept = selected(whole.untimed(["one", "two"]), whole.timed(True), "baselines deep|two")
    stores = [f"store deepseek-v3 {recipe}" for recipe in plan.RECIPES]
    assert [each.name for each in kept] == ["check two", *stores]


def test_a_module_from_outside_the_kit_is_refused(tmp_path):
    jobs.require_from(tmp_path)
    (tmp_path / "moejax").mkdir()
    with pytest.raises(jobs.Failure, match="not from the kit"):
        jobs.require_from(tmp_path)


def test_one_row_that_is_not_finite_is_no_agreement():
    expected = np.ones((5, 4))
    found = 1.5 * expected
    assert jobs.median_error(found, expected) == 0.5
    found[0, 0] = np.nan
    assert jobs.median_error(found, expected) is None


def test_the_plan_has_the_models_own_sizes():
    for model, (_, vocabulary) in plan.COMPARED.items():
        config = json.loads((pack.ROOT / "configs" / "models" / f"{model}.json").read_text())
        assert plan.FULL.widths[model] == (config["hidden_size"], config["moe_intermediate_size"])
        assert vocabulary == config["vocab_size"] // config["num_hidden_layers"]


def test_runs_take_turns_and_a_drift_cancels():
    order = []

    def run(name, cost):
        return lambda number: order.append(name) or cost * [1000, 1, 2, 4][number]

    seconds = comparisons.in_turns({"a": run("a", 1), "b": run("b", 3)}, rounds=3)
    assert "".join(order) == "abbaabba" and seconds == {"a": [1, 2, 4], "b": [3, 6, 12]}
    assert comparisons.speedup(seconds["a"], seconds["b"]) == 3


def test_the_decode_kernel_is_compared_product_for_product(monkeypatch):
    """The clock counts the bytes of weights that a run is given, as if all ways read as fast."""

    def compare():
        return next(jobs.decode_kernel("cpu", {"m": (128, 64)}, 300_000, calls=2, rounds=1))

    def weigh(products, way):
        return sum(each.nbytes for each in jax.tree.leaves(products._ways[way][1][0]))

    with monkeypatch.context() as patch:

        def timed(run):
            with monkeypatch.context() as inner:
                inner.setattr(comparisons.DecodeProducts, "results", weigh)
                counts = run()
            assert min(counts) >= 300_000
            return sum(counts), None

        patch.setattr(comparisons, "timed", timed)
        found = compare()
    packed = found["m.gate_up"]["bytes"]
    assert found["m.gate_up"]["seconds"]["kernel"] == [packed]
    assert found["m.gate_up.share_of_reads"] == 1
    assert found["m.gate_up.over_bfloat16"] == 8 * 128 * 128 * 2 / packed

    right = Kernels.multiply
    monkeypatch.setattr(Kernels, "multiply", lambda *a, **k: 1.05 * right(*a, **k))
    with pytest.raises(jobs.Failure, match="differs from the product in bfloat16"):
        compare()


@pytest.mark.exhaustive
@pytest.mark.timeout(2400)
def test_the_rehearsal(tmp_path):
    """Packing the kit needs the package index."""
    pack.pack(kit := tmp_path / "kit")
    environment = os.environ | {"PYTHON": sys.executable, "JAX_PLATFORMS": "cpu"}
    refused = subprocess.run([kit / "run", tmp_path / "none"], env=environment, capture_output=True)
    assert refused.returncode == 2 and b"a GPU was asked for" in refused.stdout

    subprocess.run(
        [kit / "run", out := tmp_path / "out", "--rehearse"], env=environment, check=True
    )
    findings = {name: row["findings"] for name, row in read(out).items()}
    for name in findings["list of checks"]["checks"]:
        assert findings[f"check {name}"]["error"] <= findings[f"check {name}"]["limit"]
    refined = [findings[f"gate {gate}"]["prefill_refined"] for gate in plan.GATES]
    assert refined == pytest.approx([3, 1, 2, 8, 0, 3, 3, 3], abs=0.5)
    for model in plan.COMPARED:
        compared = findings[f"baselines {model}"]
        for name, (_, _, share) in plan.BASELINES.items():
            assert f"{compared[name]['model']['device_share']:.0%}" == share
            assert compared[f"decode_over_{name}"] > 0 and compared[f"prefill_over_{name}"] > 0
        assert findings["decode kernel"][f"{model}.down.over_bfloat16"] > 0
    assert findings["a streamed prompt"]["model"]["long_prompt"]
    assert not offline_prefix() or findings["software"]["network_interfaces"] == ["lo"]
    assert len([*out.iterdir()]) <= 8 and moejax.plan("qwen3-235b", out / "hardware.toml")
    with tarfile.open(out / "trace.tar.gz") as archive:
        assert any(name.endswith(".xplane.pb") for name in archive.getnames())
