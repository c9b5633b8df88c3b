"""Real processes on loopback."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import parallel_case
import pytest

import moejax

COMMAND = [sys.executable, "-m", "moejax"]


@pytest.fixture(autouse=True)
def on_the_host(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")


def launch(options, *arguments):
    command = [*COMMAND, "launch", *options.split(), parallel_case.__file__, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=280)


def is_running(pid):
    status = Path(f"/proc/{pid}/stat")
    return status.exists() and status.read_text().rpartition(")")[2].split()[0] != "Z"


@pytest.mark.parametrize(
    ("processes", "nodes"), [(2, 2), pytest.param(4, 2, marks=pytest.mark.exhaustive)]
)
def test_processes_agree_with_one_while_the_slots_change(
    store, checkpoint, model, tmp_path, monkeypatch, processes, nodes
):
    monkeypatch.setenv("MOEJAX_CACHE", str(tmp_path / "cache"))
    source = store if processes == 4 else checkpoint
    job = launch(f"-n {processes} --nodes {nodes}", "agree", source, tmp_path)
    assert job.returncode == 0 and "warning" not in job.stderr.lower(), job.stderr
    prompts = parallel_case.PROMPTS
    replies = model.generate(prompts, gate="top:2", max_tokens=8, ignore_stop=True)
    for index in range(processes):
        found = np.load(tmp_path / f"{index}.npz")
        assert found["replies"].tolist() == replies and found["nodes"] == nodes
        np.testing.assert_array_equal(found["logits"], np.load(tmp_path / "0.npz")["logits"])
    replayed = moejax.replay(found["counts"], parallel_case.restless, devices=processes)
    np.testing.assert_array_equal(found["loads"], replayed.tokens)
    assert replayed.plan_changes == len(found["counts"]) - 2
    assert (
        found["loads"] != moejax.replay(found["counts"], "vanilla", devices=processes).tokens
    ).any()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("sleep", "has not joined the step"),
        ("stop", "has died or is stopped"),
    ],
)
def test_a_hung_process_ends_the_job_and_is_named(tmp_path, how, message):
    job = launch("-n 2 --timeout 5", "fail", how, tmp_path)
    assert job.returncode == 1 and f"process 1 {message}, after a wait of 5 s" in job.stderr
    pids = [path.name for path in tmp_path.iterdir()]
    assert len(pids) == 2 and not any(map(is_running, pids))


def test_a_users_loop_survives_a_hung_policy_and_times_out(store):
    job = launch("-n 2", "own_loop", store)
    assert job.stdout.count("replanned") == 2, job.stderr
    assert "keeping the old placement: the policy of process 1 is late" in job.stderr
    assert job.returncode == 1 and "process 1 has not joined the step, after a" in job.stderr


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_joining_under_mpirun():
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]
    command = ["mpirun", *options, sys.executable, parallel_case.__file__, "count"]
    printed = subprocess.check_output(command, text=True, timeout=200)
    assert sorted(printed.splitlines()) == ["0 of 2: [0, 7]", "1 of 2: [0, 7]"]


SLURM = {
    "JOB_ID": 5,
    "STEP_ID": 0,
    "STEP_NUM_TASKS": 3,
    "PROCID": 2,
    "STEP_NODELIST": "g[07-09,12]-ib,h",
}
MPI = {"SIZE": 4, "RANK": 3, "LOCAL_SIZE": 2, "LOCAL_RANK": 1}


@pytest.mark.parametrize(
    ("scheduler", "more", "expected"),
    [
        (
            "slurm",
            "SLURM_STEP_TASKS_PER_NODE=1(x3) SLURM_NODEID=2 SLURM_LOCALID=0",
            ("g07-ib", 3, 2, None),
        ),
        (
            "slurm",
            "SLURM_STEP_TASKS_PER_NODE=1,2 SLURM_NODEID=1 SLURM_LOCALID=1",
            ("g07-ib", 3, 2, 1),
        ),
        (
            "slurm",
            "SLURM_STEP_TASKS_PER_NODE=3 SLURM_NODEID=0 SLURM_LOCALID=2 CUDA_VISIBLE_DEVICES=2",
            ("127.0.0.1", 3, 2, None),
        ),
        ("mpi", "PMIX_NAMESPACE=prterun-node-1-4711@1 SLURM_STEP_NUM_TASKS=2", ("node-1", 4, 3, 1)),
        ("mpi", "OMPI_MCA_orte_hnp_uri=15.0;tcp://10.0.0.1,10.1.0.1:34911", ("10.0.0.1", 4, 3, 1)),
    ],
)
def test_what_jax_is_told_under_a_scheduler(monkeypatch, scheduler, more, expected):
    def initialize(coordinator, processes, process, *, local_device_ids, **options):
        assert options["cluster_detection_method"] == "deactivate"
        raise LookupError(coordinator.rpartition(":")[0], processes, process, local_device_ids)

    prefix, settings = ("SLURM_", SLURM) if scheduler == "slurm" else ("OMPI_COMM_WORLD_", MPI)
    for name, value in settings.items():
        monkeypatch.setenv(prefix + name, str(value))
    for each in more.split():
        monkeypatch.setenv(*each.split("="))
    monkeypatch.setattr("jax.distributed.initialize", initialize)
    monkeypatch.setattr("jax._src.xla_bridge.backends_are_initialized", lambda: False)
    with pytest.raises(LookupError) as told:
        moejax.distributed.init()
    assert told.value.args == expected


def test_a_job_of_one_process_prints_json_alone(store):
    options = ["--processes", "1", "--max-tokens", "2", "--gate", "all", "--json"]
    printed = subprocess.check_output([*COMMAND, "generate", store, "Hi", *options])
    assert json.loads(printed)["processes"] == 1
    for _ in range(2):  # JAX has started by the second time.
        assert moejax.distributed.init("127.0.0.1:1", 1, 0).size == 2


@pytest.mark.exhaustive
def test_a_second_job_compiles_no_step(store, tmp_path, monkeypatch):
    monkeypatch.setenv("MOEJAX_CACHE", str(tmp_path))
    monkeypatch.setenv("JAX_LOG_COMPILES", "1")
    command = [*COMMAND, "launch", "-n", "2", parallel_case.__file__, "one_step", store]
    logs = [subprocess.run(command, capture_output=True, text=True, check=True) for _ in range(2)]
    assert [each.stderr.count("cache hit for 'jit_forward'") for each in logs] == [0, 2]


def test_no_pulse_is_under_way_when_python_shuts_down():
    script = """
import atexit, threading, time, types
from moejax.distributed.watchdog import Watchdog
calling = threading.Event()
def pulse(*_, **__):
    calling.set(); time.sleep(0.3); calling.clear()
atexit.register(lambda: print(calling.is_set()))
Watchdog().start(types.SimpleNamespace(key_value_set=pulse), 0, 2, 60)
calling.wait()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


@pytest.mark.exhaustive
def test_processes_with_different_settings_refuse_to_start(store):
    job = launch("-n 2", "differ", store)
    assert job.stdout.count("differ in their tokens") == 2
    assert (
        job.returncode == 1 and "processes 0 and 1 differ in their slots: 1 against 2" in job.stderr
    )


def test_a_killed_process_is_named_and_finished_replies_are_kept(store, tmp_path):
    output = tmp_path / "replies.jsonl"
    (tmp_path / "prompts.txt").write_text("Why?\n" * 2000)
    options = ["--prompts", tmp_path / "prompts.txt", "-o", output, "--max-tokens", "9", "--json"]
    parent = subprocess.Popen(
        [*COMMAND, "generate", store, "--processes", "2", *options],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    while not (output.exists() and output.read_text().endswith("\n")):
        assert parent.poll() is None, parent.stderr.read()
        time.sleep(0.05)
    children = Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().split()
    os.kill(int(children[1]), signal.SIGKILL)
    printed, errors = parent.communicate(timeout=60)
    assert parent.returncode == 1 and "process 1 was killed by SIGKILL" in errors
    assert not any(map(is_running, children))
    kept = json.loads(printed)["replies"]
    assert (
        kept == [json.loads(line) for line in output.read_text().splitlines()]
        and 0 < len(kept) < 2000
    )
    assert all(reply["token_ids"] or reply["finish_reason"] == "stop" for reply in kept)


def test_mistakes(run, store, tmp_path):
    (tmp_path / "full").write_text("mine")
    for arguments, message in [
        (["launch", "-n", 2, tmp_path / "none.py"], "there is no script"),
        (["launch", "-n", 3, "--nodes", 2, __file__], "do not divide among 2 nodes"),
        (["launch", "-n", 0, __file__], "from 1 to 256"),
        (["generate", store], "either PROMPT or --prompts"),
        (["generate", store, "Hi", "--processes", 2, "--policy", "best"], "unknown policy"),
        (["generate", store, "Hi", "--nodes", 2], "--nodes needs --processes"),
        (["generate", store, "Hi", "--coordinator", "nowhere"], "a host and a port"),
        (["generate", store, "Hi", "--coordinator", "127.0.0.1:1"], "the number of processes"),
        (["generate", store, "--prompts", __file__, "-o", tmp_path / "full"], "name a new file"),
    ]:
        assert message in run(*arguments, status=2)
