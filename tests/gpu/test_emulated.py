"""The tests of the kernels' numbers, on the PTX that a GPU would be given."""

import dataclasses
import re

import jax
import numpy as np
import pytest
from emulator import Program
from targets import compile_for, described, gpu_mesh
from test_device_kernels import *  # noqa: F403
from test_device_kernels import BLOCKS
from test_device_mixers import *  # noqa: F403

from kernels_pallas import mosaic
from kernels_pallas.kernels import Kernels

_KERNELS = {}


@dataclasses.dataclass(frozen=True)
class Emulated(Kernels):
    mesh: jax.sharding.Mesh

    def _run(self, launch, *inputs, updated=()):
        arrays, structure = jax.tree.flatten((inputs, updated))

        def alone(*arrays):
            inputs, updated = structure.unflatten(arrays)
            return mosaic.run(launch, *inputs, updated=updated)

        shapes = [described(self.mesh, each.shape, each.dtype) for each in arrays]
        compiled = compile_for(self.mesh, jax.jit(alone, keep_unused=True), *shapes)
        name = re.search(r'kernel_hash = "(.*?)",', compiled.source)[1]
        [kernel] = _KERNELS[name] = _KERNELS.get(name) or compiled.kernels[launch.name]
        # Pallas gives the call its operands and results in an order of its own.
        operands = re.search(r"@mosaic_gpu_v2\((.*?)\)", compiled.source)[1]
        returned = re.search(r"^ +return (.*?):", compiled.source, re.MULTILINE)[1]
        results = re.findall(r"%\d+(?:#(\d+))?", returned)
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (*updated, *launch.results)]

        def emulate(*arrays):
            arrays = [np.array(each) for each in arrays]
            written = arrays[len(arrays) - len(updated) :]
            written += [np.full(each.shape, 12345, each.dtype) for each in launch.results]
            buffers = [arrays[int(n)] for n in re.findall(r"%arg(\d+)", operands)]
            buffers += [written[n] for n in np.argsort([int(n or 0) for n in results])]
            parameters = [buffers[n] for n in kernel.buffers]
            Program(kernel.ptx).run(kernel.grid, parameters, kernel.shared_bytes)
            return written

        return jax.pure_callback(emulate, shapes, *arrays)


@pytest.fixture
def kernels(capability):
    return Emulated("pallas", BLOCKS, gpu_mesh(capability))
