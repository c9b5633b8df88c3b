"""Compiles for NVIDIA GPUs that are not there, and reads what the compiler left behind."""

import dataclasses
import importlib
import os
import re
import shutil
import subprocess
from pathlib import Path

import jax
import numpy as np
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import utils

from host_ffi.library import library
from moejax.distributed.job import AXIS

# Each architecture's GPU, multiprocessors, and the most shared memory that a block may ask for.
GPUS = {
    80: ("NVIDIA A100-SXM4-80GB", 108, 163 * 1024),
    86: ("NVIDIA GeForce RTX 3090", 82, 99 * 1024),
    89: ("NVIDIA GeForce RTX 4090", 128, 99 * 1024),
    90: ("NVIDIA H100 80GB HBM3", 132, 227 * 1024),
    100: ("NVIDIA B200", 148, 227 * 1024),
    120: ("NVIDIA GeForce RTX 5090", 170, 99 * 1024),
}
_TARGET = """
platform_name: "CUDA"
runtime_version {{ major: 13 }}
device_description_str: "{name}"
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {features} }}
  driver_version: "13.0.0" runtime_version: "13.0.0"
  core_count: {cores} fpus_per_core: 128 clock_rate_ghz: 1.5
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 1536
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {shared}
  shared_memory_per_core: {shared}
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  l2_cache_size: 40000000 memory_bandwidth: 2000000000000 device_memory_size: 400000000000
}}
"""


def gpu_mesh(capability, devices=1):
    jax.devices()  # This finds the plugin.
    library()  # Its CUDA handlers must be registered.
    utils._infer_arch = lambda: divmod(capability, 10)  # Mosaic would ask a device.
    name, cores, shared = GPUS[capability]
    target = _TARGET.format(
        name=name,
        cores=cores,
        shared=shared,
        major=capability // 10,
        minor=capability % 10,
        features="ACCELERATED_FEATURES" if capability >= 90 else "NONE",
    )
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=target, topology=f"1x1x{devices}"
    )
    return jax.sharding.Mesh(topology.devices, (AXIS,))


def described(mesh, shape, dtype=np.int32):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P()))


@dataclasses.dataclass
class Kernel:
    """What Mosaic made, and how its host code launches it."""

    ptx: str
    machine_code: str
    spilled_bytes: int
    grid: list[int]
    shared_bytes: int
    buffers: list[int]  # Each parameter's place among the call's operands and results.

    @classmethod
    def read(cls, path):
        log = path.with_suffix(".mlir-passes.log").read_text()
        launch = re.search(r"launch_func.*?blocks in \((.*?)\)(.*) args\((.*?)\)", log)
        host = log[log.rindex("func.func", 0, launch.start()) : launch.start()]
        places = dict(re.findall(r"(%\w+) = llvm.getelementptr \S+\[(\d+)\]", host))
        loaded = dict(re.findall(r"(%\w+) = llvm.load (%\w+)", host))
        return cls(
            path.read_text(),
            next(path.parent.glob(f"{path.stem}.sass*")).read_text(),
            int(re.search(r"(\d+) bytes spill stores", path.with_suffix(".ptxas").read_text())[1]),
            [int(size) for size in re.findall(r"%c(\d+)", launch[1])],
            int(re.search(r"shared_memory_size %c(\d+)", launch[2])[1]),
            [int(places.get(loaded[name], 0)) for name in re.findall(r"%\w+", launch[3])],
        )


@dataclasses.dataclass
class Compiled:
    source: str  # StableHLO.
    executable: jax.stages.Compiled
    kernels: dict[str, list[Kernel]]  # Only those that this process had not yet compiled.
    fusions: list[str]  # The PTX of XLA's own kernels.
    thunks: str

    def parents_of(self, kind):
        """The kind of thunk that each thunk of this kind lies directly within."""
        thunks = re.findall(r"^( *)\d+: (k\w+)", self.thunks, re.MULTILINE)
        for index, (indent, own) in enumerate(thunks):
            if own == kind:
                yield next((k for less, k in thunks[index::-1] if len(less) < len(indent)), None)


def compile_for(mesh, function, *arguments):
    dump = Path(os.environ["MOSAIC_GPU_DUMP_TO"])
    shutil.rmtree(dump, ignore_errors=True)
    dump.mkdir()
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        lowered = function.lower(*arguments)
        executable = lowered.compile({"xla_dump_to": f"{dump}/xla", "xla_dump_emitter_re": "ptx"})
    kernels = {}
    for path in dump.glob("*.ptx"):
        kernels.setdefault(re.sub(r"_\d+$", "", path.stem), []).append(Kernel.read(path))
    spills = {name: max(kernel.spilled_bytes for kernel in each) for name, each in kernels.items()}
    assert not any(spills.values()), spills
    fusions = [text for path in dump.glob("xla/*.ptx") if ".entry" in (text := path.read_text())]
    thunks = sorted(dump.glob("xla/*thunk_sequence*.txt"))[-1].read_text()
    return Compiled(lowered.as_text(), executable, kernels, fusions, thunks)


def spilled_bytes(ptx, capability):
    """For each entry point, by NVIDIA's assembler."""
    [folder] = [
        Path(p) for p in importlib.import_module("nvidia").__path__ if Path(p, "cu13/bin").exists()
    ]
    architecture = f"sm_{capability}" + "a" * (capability >= 90)
    command = [folder / "cu13/bin/ptxas", "-v", "-arch", architecture, "-o", os.devnull, "-"]
    report = subprocess.run(command, input=ptx, capture_output=True, text=True, check=True).stderr
    found = re.findall(r"properties for (\w+)\n.*?(\d+) bytes spill stores", report)
    assert found, report
    return {name: int(count) for name, count in found}
