import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import moejax
from host_ffi import available_cores, instruction_sets


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "350000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "200000 100000"}, 2),
        ("3:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8),
    ],
)
def test_threads_respect_affinity_and_quotas(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert available_cores(tmp_path) == expected


def test_hardware_threads_of_one_core_count_once(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2}, raising=False)
    for cpu, siblings in enumerate(["0,2", "1,3", "0,2"]):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology"
        folder.mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(siblings)
    assert available_cores(tmp_path) == 2


def test_an_instruction_set_runs_or_raises(store, monkeypatch):
    assert moejax.load(store).executor.backend.ops.host.isa == instruction_sets()[0]
    monkeypatch.setenv("MOEJAX_ISA", "portable")
    assert moejax.load(store).executor.backend.ops.host.isa == "portable"
    monkeypatch.setenv("MOEJAX_ISA", "mmx")
    with pytest.raises(moejax.InputError, match="cannot run the instruction set 'mmx'"):
        moejax.load(store)


def test_results_are_the_same_on_several_numa_nodes(store, model):
    cpu = min(os.sched_getaffinity(0))
    arguments = ["generate", store, "Hi", "--max-tokens", "20", "--threads", "5", "--json"]
    output = subprocess.check_output(
        [sys.executable, "-m", "moejax", *arguments],
        env=os.environ | {"MOEJAX_NODES": f"{cpu}:{cpu}:{cpu}"},
    )
    assert json.loads(output)["token_ids"] == model.stream("Hi", max_tokens=20).finish().token_ids


def test_idle_threads_sleep(store):
    def states():
        for path in tasks() - before:
            with contextlib.suppress(OSError):  # One of XLA's threads may have ended.
                yield path.read_text().rsplit(") ")[-1][0]

    def tasks():
        return set(Path("/proc/self/task").glob("*/stat"))

    model = moejax.load(store, threads=11)
    before = tasks()
    model.logits([1, 2, 3])
    assert len(list(states())) >= 10
    for _ in range(600):
        if all(set(states()) == {"S"} for _ in range(20)):
            return
        time.sleep(0.05)
    pytest.fail("the workers are still spinning")
