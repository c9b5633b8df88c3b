"""What is said of a GPU that is not supported, and the cores that are left for one that is.

Descriptions of cards stand in for JAX's devices, and a library of one function for the driver.
"""

import importlib
import subprocess
import sys
import types
import warnings

import jax
import pytest

import moejax
from moejax import Hybrid, InputError
from moejax.backends.hybrid import support
from moejax.hardware import doctor
from moejax.loading import default_backend

HUB_ID = "someone/some-model"
RTX_3090, T4 = ("RTX 3090", "8.6"), ("Tesla T4", "7.5")


class Reached(Exception):
    """Loading came as far as a function that a test replaced. It has that one's arguments."""


def reached(*arguments):
    raise Reached(*arguments)


@pytest.fixture(scope="module")
def driver_library(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "driver.so"
    source = """#include <stdlib.h>
    int cuDriverGetVersion(int* version) { *version = atoi(getenv("DRIVER_CUDA")); return 0; }"""
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return path


@pytest.fixture
def machine(monkeypatch, tmp_path, driver_library):
    """Pretends to have some cards, and returns a mesh of them. Looking for a model raises."""
    host_devices = jax.local_devices(backend="cpu")

    def machine(*cards, version="0.11.2", driver=13000, plugin=13, starts=True):
        gpus = [
            types.SimpleNamespace(
                platform="gpu",
                device_kind=kind,
                compute_capability=capability,
                memory_stats=lambda: {"bytes_limit": 80e9},
            )
            for kind, capability in cards
        ]

        def local_devices(backend=None):
            if not starts:
                raise RuntimeError("Unable to initialize backend 'cuda': no supported devices")
            if backend == "gpu" and not gpus:
                raise RuntimeError("Unknown backend: 'gpu' requested")
            return gpus if gpus and backend != "cpu" else host_devices

        def join(**_):
            return types.SimpleNamespace(local_devices=local_devices())

        monkeypatch.setattr(jax, "local_devices", local_devices)
        monkeypatch.setattr(jax, "default_backend", lambda: local_devices()[0].platform)
        monkeypatch.setattr(jax, "__version__", version)
        monkeypatch.setattr(jax, "__version_info__", tuple(map(int, version.split("."))))
        monkeypatch.setattr(moejax.distributed, "init", join)
        monkeypatch.setenv("DRIVER_CUDA", str(driver))
        (tmp_path / f"jax_cuda{plugin}_plugin").mkdir(exist_ok=True)
        importlib.invalidate_caches()
        return types.SimpleNamespace(local_devices=gpus)

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(support, "_DRIVER_LIBRARY", str(driver_library))
    monkeypatch.setattr(support, "driver_problem", lambda: None)
    monkeypatch.setattr("moejax.loading.locate", reached)
    monkeypatch.setattr("moejax.cli.loading.Loader.starts_processes", False)
    return machine


UNSUPPORTED = {
    "Tesla T4 has compute capability 7.5": ([T4], {}),
    "Future has compute capability 13.0": ([("Future", "13.0")], {}),
    "MI300X is not NVIDIA's": ([("MI300X", "gfx942")], {}),
    "JAX 0.11.1 is installed": ([RTX_3090], {"version": "0.11.1"}),
    "JAX 0.12.2 is installed": ([RTX_3090], {"version": "0.12.2"}),
    "only CUDA 12.4, and JAX's plugin is for CUDA 13": ([RTX_3090], {"driver": 12040}),
    "only CUDA 12.8": ([], {"driver": 12080, "starts": False}),
    "no supported devices": ([], {"starts": False}),
}


@pytest.mark.parametrize("message", UNSUPPORTED)
def test_every_entry_names_what_is_unsupported_before_a_download(machine, run, message):
    cards, software = UNSUPPORTED[message]
    mesh = machine(*cards, **software)
    for options in [{"backend": "hybrid"}, {"backend": Hybrid(kernels="twin")}, {"mesh": mesh}]:
        with pytest.raises(InputError, match=message):
            moejax.load(HUB_ID, **options)
    for command in [
        ("generate", HUB_ID, "Hi"),
        ("generate", HUB_ID, "Hi", "--policy", "waterfill"),
        ("chat", HUB_ID),
        ("serve", HUB_ID, "--port", 0),
        ("bench", HUB_ID),
        ("doctor",),
        ("tune",),
    ]:
        assert message in run(*command, status=2), command


@pytest.mark.parametrize(
    ("capability", "software"),
    [
        ("8.0", {}),
        ("10.0", {"version": "0.12.1"}),
        ("12.1", {"driver": 14000}),
        ("9.0", {"driver": 12000, "plugin": 12}),
    ],
)
def test_the_ends_of_each_range_are_supported(machine, capability, software):
    mesh = machine(("A card", capability), **software)
    for options in [{"backend": "hybrid"}, {"mesh": mesh}]:
        with pytest.raises(Reached):
            moejax.load(HUB_ID, **options)


def test_all_problems_are_named_at_once(machine, monkeypatch):
    machine(T4, T4, version="0.10.2", driver=12040)
    monkeypatch.setattr(support, "sys", types.SimpleNamespace(version_info=(3, 11, 9)))
    with pytest.raises(
        InputError, match=r"T4.*jax\[cuda12\] in place.*0\.10\.2.*Python 3\.12"
    ) as e:
        Hybrid(devices=2).find_devices()
    assert str(e.value).count("T4") == 1


def test_only_the_cards_that_are_used_must_be_supported(machine, run):
    mesh = machine(RTX_3090, T4)
    assert len(Hybrid().find_devices()) == 1
    for options in [{"backend": Hybrid(devices=2)}, {"mesh": mesh}]:
        with pytest.raises(InputError, match="T4"):
            moejax.load(HUB_ID, **options)
    assert "T4" in run("doctor", status=2)


@pytest.mark.parametrize(
    "backend", ["cpu", Hybrid(device="cpu"), Hybrid(device="cpu", kernels="interpret")], ids=str
)
def test_a_cpu_needs_none_of_it(machine, backend):
    machine(T4, version="0.10.2", driver=11080)
    with pytest.raises(Reached):
        moejax.load(HUB_ID, backend)


def test_a_mesh_is_checked_before_a_download(machine):
    mesh = machine(RTX_3090)
    for backend, message in [
        ("cpu", "needs a mesh of CPUs"),
        (Hybrid(device="cpu"), "the mesh has gpu devices"),
        (Hybrid(devices=2), "only settings are"),
    ]:
        with pytest.raises(InputError, match=message):
            moejax.load(HUB_ID, backend, mesh=mesh)


def test_a_gpu_that_jax_passes_over_is_named(machine, monkeypatch):
    machine(driver=12040)
    with warnings.catch_warnings(action="error"):  # The CPU was chosen.
        assert default_backend() == "cpu"
    config = types.SimpleNamespace(values={"jax_platforms": None})
    monkeypatch.setattr(support, "jax", types.SimpleNamespace(**vars(jax) | {"config": config}))
    with pytest.warns(UserWarning, match=r"not used, because .* only CUDA 12\.4"):
        assert default_backend() == "cpu"
        assert "only CUDA 12.4" in doctor.prepare(Hybrid(), 1).machine["no_gpu"]
    with pytest.raises(InputError, match=r"only CUDA 12\.4"):
        Hybrid(device="gpu").find_devices()
    monkeypatch.setattr(support, "_DRIVER_LIBRARY", "no-such-driver.so")
    with warnings.catch_warnings(action="error"):
        assert default_backend() == "cpu"


def test_a_plan_for_this_machine_names_its_unsupported_card(machine):
    machine(T4)
    plan = moejax.plan("qwen3-235b")
    assert not plan.estimates and "It cannot run" in plan.notes[0] and "T4" in plan.notes[0]
    assert moejax.plan("qwen3-235b", "paper").fits


@pytest.fixture
def cores(monkeypatch):
    return lambda count: monkeypatch.setattr("host_ffi.cores.available_cores", lambda: count)


@pytest.mark.parametrize(
    ("count", "backend", "threads", "expected"),
    [
        (16, None, None, 15),
        (16, Hybrid(devices=2), None, 14),
        (2, Hybrid(devices=2), None, 1),
        (16, Hybrid(devices=2), 16, 16),
        (16, Hybrid(device="cpu", devices=2), None, 16),
    ],
)
def test_each_gpu_is_left_a_core(
    store, machine, cores, monkeypatch, count, backend, threads, expected
):
    machine(RTX_3090, RTX_3090)
    cores(count)
    monkeypatch.setattr("moejax.loading.locate", lambda *_: store)
    monkeypatch.setattr("moejax.engine.hybrid.prepare", reached)
    with pytest.raises(Reached) as stop:
        moejax.load(store, backend, threads=threads)
    assert stop.value.args[1].threads == expected


@pytest.mark.parametrize(
    ("gpus", "processes", "threads", "expected"),
    [(1, 1, None, 31), (1, 4, None, 7), (4, 1, None, 7), (2, 32, None, 1), (2, 2, 9, 9)],
)
def test_on_a_mesh_the_gpus_divide_the_cores(
    store, machine, cores, monkeypatch, gpus, processes, threads, expected
):
    mesh = machine(*[RTX_3090] * gpus)
    cores(32)
    monkeypatch.setattr("moejax.loading.locate", lambda *_: store)
    monkeypatch.setattr("moejax.engine.mesh_loading.load_on_mesh", reached)
    job = sys.modules["moejax.distributed.job"]
    monkeypatch.setattr(job, "_job", job.Job(sharers=processes))
    with pytest.raises(Reached) as stop:
        moejax.load(store, mesh=mesh, threads=threads)
    assert stop.value.args[2].threads == expected


def test_a_conversion_has_every_core(checkpoint, machine, cores, monkeypatch):
    machine(RTX_3090)
    cores(16)
    monkeypatch.setattr("moejax.loading.locate", lambda *_: checkpoint)
    monkeypatch.setattr("moejax.engine.hybrid.prepare", lambda *_: None)
    monkeypatch.setattr("moejax.loading.cached_store", reached)
    with pytest.raises(Reached) as stop:
        moejax.load(checkpoint, "hybrid")
    assert stop.value.args[3].threads == 16


def test_doctor_leaves_the_gpu_a_core(machine, cores):
    machine(RTX_3090, RTX_3090)
    cores(16)
    found = [doctor.prepare(Hybrid(), threads).machine["threads"] for threads in (None, 16)]
    assert found == [15, 16]


def test_a_plan_counts_the_threads_that_are_left(machine, cores, monkeypatch, tmp_path):
    def host_seconds(count, gpus):
        """With every expert refined, the host's products are what a prompt waits for."""
        cores(count)
        plan = moejax.plan("qwen3-235b", devices=gpus, device_memory="0%", gates=["all"])
        return 1 / plan.estimates["all"].prefill_tokens_per_s

    machine(RTX_3090, RTX_3090)
    monkeypatch.setenv("MOEJAX_CACHE", str(tmp_path))
    monkeypatch.setattr("moejax.hardware.measure.memory_limit", lambda: 10**12)
    assert host_seconds(3, 2) == host_seconds(2, 1) == pytest.approx(2 * host_seconds(3, 1), 0.01)
    rates = "host_bytes_per_s=1e12\nhost_products_per_s=1e10\nexchange_s=1e-5\n"
    (tmp_path / "hardware.toml").write_text(
        f"[latency]\nsigma=0.1\neta=0.1\nr_star=2\n[rates]\n{rates}device_bytes_per_s=1e12"
    )
    assert host_seconds(3, 2) == pytest.approx(2 * host_seconds(3, 1), 0.01)
    assert host_seconds(3, 1) == host_seconds(9, 1)  # What `doctor` measured.
