"""Validates this machine's backends, and measures its hardware profile."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from host_ffi import Host
from kernels_pallas.kernels import Kernels
from moejax.backends.cpu import cpu_backend, host_devices
from moejax.backends.hybrid.block_table import blocks_for
from moejax.backends.hybrid.settings import Hybrid, capability, host_beside
from moejax.backends.hybrid.support import local_gpus, why_no_gpu
from moejax.hardware import measure
from moejax.hardware.checks import Check, Trial, trials
from moejax.hardware.kernel_rates import kernel_rates
from moejax.hardware.random_experts import RandomExperts
from moejax.models.architecture import RoutedExperts
from moejax.umia.latency import HardwareProfile, KernelRates, LatencyModel, Rates

_POOL_EXPERTS = 48  # At DeepSeek-V3's shape they take 1.3 GB, far more than any cache.


@dataclasses.dataclass(frozen=True)
class Doctor:
    settings: Hybrid
    device: jax.Device
    host: Host
    machine: dict[str, Any]
    trials: list[Trial]

    def check(self, trial: Trial) -> Check:
        with jax.default_device(self.device):
            return trial.run()

    def figures(self, width: int, expert_width: int) -> Iterator[dict[str, Any]]:
        """Yields them as they are measured. Without a GPU, the layer that is timed is `cpu`'s."""
        host, on_gpu = self.host, self.device.platform == "gpu"
        shape = RoutedExperts(_POOL_EXPERTS, 8, expert_width)
        with jax.default_device(self.device), RandomExperts(width, shape) as experts:
            held = dataclasses.replace(self.settings, device_memory="100%" if on_gpu else "0%")
            hybrid = experts.executor(held, host)
            yield {"exchange_s": measure.exchange_seconds(hybrid)}
            yield {"host_bytes_per_s": measure.host_bandwidth(hybrid, host)}
            with jax.default_device(host_devices()[0]):
                on_host = experts.executor(cpu_backend(host), host)
            timed = hybrid if on_gpu else on_host
            latency, figures = measure.measure_layer(experts, timed)
            yield figures | latency.model_dump()
            by_neuron = measure.measure_neurons(experts, timed).model_dump()
            yield {f"neuron_{name}": figure for name, figure in by_neuron.items()}
            products = measure.products_per_second(experts, timed, on_device=False)
            yield {"host_products_per_s": products}
            with jax.default_device(host_devices()[0]):
                yield from kernel_rates(experts, on_host)
            if on_gpu:
                rates = measure.device_bandwidths(experts, hybrid)
                share = rates["decode_kernel_bytes_per_s"] / rates["device_bytes_per_s"]
                yield rates | {"decode_kernel_share": share}


def prepare(settings: Hybrid, threads: int | None) -> Doctor:
    """Without a GPU, kernels are interpreted. With several, the last check uses them all."""
    count = len(local_gpus()) if (on_gpu := settings.platform() == "gpu") else 1
    device = dataclasses.replace(settings, devices=count).find_devices()[0]
    host = host_beside([device], threads)
    kernels = Kernels("pallas" if on_gpu else "interpret", blocks_for(capability(device)))
    machine = {"backend": "hybrid" if on_gpu else "cpu", "device": device.device_kind}
    machine |= {"kernels": kernels.mode, "jax": jax.__version__} | vars(host)
    if not on_gpu:
        machine["no_gpu"] = "the CPU was asked for" if settings.device else why_no_gpu()
    settings = dataclasses.replace(settings, device="gpu" if on_gpu else "cpu")
    return Doctor(settings, device, host, machine, list(trials(settings, kernels, host, count)))


def profile_of(figures: Mapping[str, Any]) -> HardwareProfile:
    """From all that `Doctor.figures` yields."""
    latency, rates, kernels = (
        {name: figures[name] for name in kind.model_fields if name in figures}
        for kind in (LatencyModel, Rates, KernelRates)
    )
    return HardwareProfile(
        latency=LatencyModel(**latency),
        neuron_latency=LatencyModel(**{name: figures[f"neuron_{name}"] for name in latency}),
        capacity=measure.own_capacity(),
        rates=Rates(**rates),
        kernels=KernelRates(**kernels),
    )
