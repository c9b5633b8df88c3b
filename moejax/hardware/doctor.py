"""Validates this machine's backends and, if they are right, measures its hardware profile."""

import dataclasses
from typing import Any, NamedTuple

import jax

from host_ffi import Host
from host_ffi.exchange import driver_problem
from kernels_pallas.kernels import Kernels
from moejax.backends.cpu import choose_host, cpu_backend
from moejax.backends.hybrid.block_table import blocks_for
from moejax.backends.hybrid.settings import Hybrid, capability
from moejax.hardware import measure
from moejax.hardware.checks import Check, Trial, trials
from moejax.hardware.random_experts import RandomExperts
from moejax.models.architecture import RoutedExperts
from moejax.progress import Progress
from moejax.umia.latency import HardwareProfile, Rates

_POOL_EXPERTS = 48  # At DeepSeek-V3's shape they take 1.3 GB, far more than any cache.


class Findings(NamedTuple):
    machine: dict[str, Any]
    checks: list[Check]
    figures: dict[str, Any]
    profile: HardwareProfile | None  # None if a check failed.


def prepare(settings: Hybrid, threads: int | None) -> tuple[Host, dict[str, Any], list[Trial]]:
    """The host, what the machine is, and its checks. Without a GPU, kernels are interpreted."""
    host, device = choose_host(threads), settings.find_devices()[0]
    on_gpu = device.platform == "gpu"
    settings = dataclasses.replace(settings, device="gpu" if on_gpu else "cpu")
    kernels = Kernels("pallas" if on_gpu else "interpret", blocks_for(capability(device)))
    machine = {"backend": "hybrid" if on_gpu else "cpu", "device": device.device_kind}
    machine |= {"kernels": kernels.mode, "jax": jax.__version__} | vars(host)
    if not on_gpu:
        machine["no_gpu"] = driver_problem() or "JAX is not using one"
    devices = len(jax.local_devices(backend=device.platform)) if on_gpu else 1
    return host, machine, list(trials(settings, kernels, host, devices))


def examine(
    settings: Hybrid,
    threads: int | None,
    width: int,
    expert_width: int,
    progress: Progress,
    checking: bool = True,
) -> Findings:
    """Without a GPU, the layer that is timed is `cpu`'s."""
    host, machine, planned = prepare(settings, threads)
    on_gpu = (device := settings.find_devices()[0]).platform == "gpu"
    settings = dataclasses.replace(settings, device="gpu" if on_gpu else "cpu")
    checks: list[Check] = []
    with jax.default_device(device):
        for trial in planned if checking else ():
            checks.append(trial.run())
            progress("Checking", len(checks), len(planned))
        if not all(check.ok for check in checks):
            return Findings(machine, checks, {}, None)

        progress("Measuring", 0, 1)
        with RandomExperts(width, RoutedExperts(_POOL_EXPERTS, 8, expert_width)) as experts:
            held = dataclasses.replace(settings, device_memory="100%" if on_gpu else "0%")
            hybrid = experts.executor(held, host)
            rates = {"exchange_s": measure.exchange_seconds(hybrid)}
            rates["host_bytes_per_s"] = measure.host_bandwidth(hybrid, host)
            timed = hybrid if on_gpu else experts.executor(cpu_backend(host), host)
            latency, figures = measure.measure_layer(experts, timed)
            rates["host_products_per_s"] = measure.products_per_second(
                experts, timed, on_device=False
            )
            if on_gpu:
                rates |= measure.device_bandwidths(experts, hybrid)
                share = rates["decode_kernel_bytes_per_s"] / rates["device_bytes_per_s"]
                figures["decode_kernel_share"] = share
        progress("Measuring", 1, 1)
    profile = HardwareProfile(
        latency=latency, capacity=measure.own_capacity(), rates=Rates(**rates)
    )
    return Findings(machine, checks, rates | figures | latency.model_dump(), profile)
