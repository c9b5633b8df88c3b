import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from programs import DEEPSEEK, GRANITE, QWEN3_NEXT, ParallelPrograms, Programs, words_shape
from targets import GPUS, compile_for, gpu_mesh, spilled_bytes

import moejax
from host_ffi.library import library
from kernels_pallas.attention import Attending
from kernels_pallas.kernels import Kernels
from moejax.backends.hybrid.block_table import blocks_for
from moejax.engine.mesh_loading import Parallel
from moejax.resplit.codebooks import distinct_formats
from moejax.resplit.formats import Layout

every_gpu = pytest.mark.parametrize("capability", GPUS)


def assert_no_spills(compiled, capability, *expected):
    assert compiled.kernels.keys() >= set(expected)
    for module in {text for modules in compiled.kernels.values() for text in modules}:
        spills = spilled_bytes(module, capability)
        assert not any(spills.values()), spills


def described(mesh, shape, dtype=jnp.int32):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P()))


@every_gpu
def test_the_exchange_kernels_assemble(capability):
    spills = spilled_bytes(library().moejax_cuda_kernels().decode(), capability)
    assert spills == dict.fromkeys(["submit", "wait"], 0)


# In CI each GPU takes its own share of the formats.
_SHARES = [
    pytest.param(gpu, share, marks=[pytest.mark.exhaustive] * (share != own))
    for own, gpu in enumerate(GPUS)
    for share in range(len(GPUS))
]


@pytest.mark.parametrize(("capability", "share"), _SHARES)
def test_every_format(capability, share):
    mesh, kernels = gpu_mesh(capability), Kernels("pallas", blocks_for(capability))
    formats = [*distinct_formats().values()][share :: len(GPUS)]
    # Rows and columns end inside a block, and the stack needs 64-bit offsets.
    layouts = [Layout(4100, 7000, format) for format in formats]

    def multiply(stacks, matrices, x):
        return [
            kernels.multiply(layout.tiling, stack, matrices[:tokens], x[:tokens], distinct=1)
            for layout, stack in zip(layouts, stacks, strict=True)
            for tokens in (1, 70)
        ]

    stacks = [described(mesh, words_shape(layout, 1024), jnp.uint32) for layout in layouts]
    arguments = stacks, described(mesh, (70, 2)), described(mesh, (70, 7000), jnp.float32)
    compiled = compile_for(mesh, jax.jit(multiply), *arguments)
    assert_no_spills(compiled, capability, "quantize")
    for name, instruction in [("multiply_vectors", "dp4a"), ("multiply_grouped", "mma")]:
        assert len(compiled.kernels[name]) == len(layouts)
        assert all(instruction in module for module in compiled.kernels[name])
    assert all("ld.global.v4" in module for module in compiled.kernels["multiply_vectors"])


@every_gpu
def test_attention_at_other_widths(capability):
    mesh, kernels = gpu_mesh(capability), Kernels("pallas", blocks_for(capability))

    def job(tokens, sharing, width):
        pages = described(mesh, (2, 2, 8, 2, 128, width), jnp.float16)
        queries = described(mesh, (tokens, 2, sharing, width), jnp.float16)
        rest = [described(mesh, (tokens,))] * 2
        return Attending(pages, described(mesh, ()), described(mesh, (1, 8)), queries, *rest)

    jobs = [job(3, 3, 16), job(100, 7, 256), job(1, 128, 512)]
    jobs[1] = jobs[1]._replace(earliest=jobs[1].position)
    compiled = compile_for(mesh, jax.jit(lambda jobs: list(map(kernels.attend, jobs))), jobs)
    assert_no_spills(compiled, capability, "attend")


def layer_schedule(text):
    """The calls of the computation that runs a layer, in their scheduled order."""
    assert "is_scheduled=true" in text
    [body] = [part for part in text.split("\n}\n") if re.search("moejax_(wait|finish_fetch)", part)]
    calls = [line for line in body.splitlines() if "custom_call_target" in line]
    return [re.search(r'moejax_(\w+)"|\bname = "(\w+)"', line).group(1, 2) for line in calls]


def assert_nothing_large_is_copied(text):
    # Weights are the only large arrays of uint32, and the cache the only one of float16.
    for shape, source in re.findall(
        r"= (?:u32|f16)\[([\d,]+)\]\S* (?:copy|transpose)\((\S+)", text
    ):
        assert math.prod(map(int, shape.split(","))) < 2**23 or source.startswith("%broadcast")
    assert not re.search(
        r"= (u32\[\d+,\d+,\d{3,}|f16\[\d+,\d+,\d+,[12],128)\S* dynamic-slice", text
    )


def check_program(programs, compiled, capability):
    """Returns the order of a layer's exchanges and products, from its router on."""
    text = compiled.executable.as_text()
    assert_no_spills(compiled, capability, "attend", "multiply_floats")
    targets = set(re.findall(r'custom_call_target="([^"]+)"', text))
    assert all(
        re.match(r"moejax_|__gpu\$xla.gpu.triton|__cublas|xla.gpu.ext.cub", t) for t in targets
    )

    assert_nothing_large_is_copied(text)
    memory, arrays = compiled.executable.memory_analysis(), programs.cache.arrays.values()
    assert (
        memory.alias_size_in_bytes
        >= sum(a.size * a.dtype.itemsize for a in arrays) / programs.plan.division.devices
    )
    assert memory.temp_size_in_bytes <= programs.plan.working_bytes

    names = [ours or kernel for ours, kernel in layer_schedule(text)]
    after_router = names[names.index("multiply_floats") + 1 :]
    return [name.partition("_")[0] for name in after_router if not name.startswith("quantize")]


# Between them these have each shape, phase, GPU, kind of gate and kind of budget.
_IN_CI = {"granite-decode-80", "granite-prefill-89", "deepseek-decode-89", "deepseek-prefill-90"}
_PROGRAMS = [
    pytest.param(
        architecture, phase, gpu, id=name, marks=[pytest.mark.exhaustive] * (name not in _IN_CI)
    )
    for shape, architecture in {"granite": GRANITE, "deepseek": DEEPSEEK}.items()
    for phase in ("prefill", "decode")
    for gpu in GPUS
    for name in [f"{shape}-{phase}-{gpu}"]
]


@pytest.mark.parametrize(("architecture", "phase", "capability"), _PROGRAMS)
def test_whole_programs(architecture, phase, capability):
    with_norms, share = {80: (False, "100%"), 89: (True, "25%"), 90: (True, "100%")}[capability]
    gains = np.ones((len(architecture.sparse_layers), architecture.experts.count), np.float32)
    gate = moejax.Impact(gains=gains) if with_norms else moejax.Top(2)
    mesh, settings = gpu_mesh(capability), moejax.Hybrid(device_memory=share, long_prompt=0)
    programs = Programs(architecture, settings, mesh, capability)
    program = programs.decode(gate) if phase == "decode" else programs.prefill(gate, 512)
    compiled = compile_for(mesh, *program)

    start = ["submit", "multiply", "wait"] if share != "100%" else ["multiply"]
    meanwhile = (1 if with_norms else 2) + (2 if architecture.experts.shared_width else 0)
    expected = [*start, "submit", *["multiply"] * meanwhile, "wait"]
    assert check_program(programs, compiled, capability) == expected
    assert set(compiled.parents_of("kCustomCall")) == {"kCommandBuffer"}


@pytest.mark.parametrize("tokens", [1, pytest.param(512, marks=pytest.mark.exhaustive)])
def test_fixed_size_state_is_updated_in_place(tokens):
    mesh, gate = gpu_mesh(90), moejax.Top(2)
    programs = Programs(QWEN3_NEXT, moejax.Hybrid(long_prompt=0), mesh, 90)
    program = programs.decode(gate) if tokens == 1 else programs.prefill(gate, tokens)
    compiled, state = compile_for(mesh, *program), programs.cache.arrays["delta_matrices"]
    assert_no_spills(compiled, 90, "attend")
    shape = ",".join(map(str, state.shape))
    assert not re.search(rf"= f32\[{shape}\]\S* copy\(", compiled.executable.as_text())
    assert compiled.executable.memory_analysis().temp_size_in_bytes <= programs.plan.working_bytes


def test_a_long_prompt_streams_on_two_gpus():
    mesh, settings = gpu_mesh(80, devices=2), moejax.Hybrid(devices=2, long_prompt=2048)
    programs = Programs(DEEPSEEK, settings, mesh, 80)
    compiled = compile_for(mesh, *programs.prefill(moejax.Top(2), 4096))
    order = check_program(programs, compiled, 80)
    assert order[:-6].count("start") == 2 and order[-6:] == ["multiply"] * 6


def test_fetching_misses_and_refilling_slots():
    mesh, settings = gpu_mesh(89), moejax.Hybrid(baseline="apex-g", device_memory="50%")
    programs = Programs(GRANITE, settings, mesh, 89)
    order = check_program(programs, compile_for(mesh, *programs.decode(moejax.Top(2))), 89)
    assert order.count("start") == order.count("finish") == 4 and "submit" not in order
    refill = compile_for(mesh, *programs.refill()).executable
    assert_nothing_large_is_copied(refill.as_text())
    assert refill.memory_analysis().temp_size_in_bytes < 2**20


def test_expert_parallelism_on_four_gpus():
    mesh = gpu_mesh(90, devices=4)
    programs = ParallelPrograms(DEEPSEEK, Parallel(overlap=True), mesh, 90)
    compiled = compile_for(programs._mesh, *programs.decode(moejax.Top(2)))
    text = compiled.executable.as_text()
    assert_no_spills(compiled, 90, "attend", "multiply_grouped")
    assert_nothing_large_is_copied(text)
    assert "callback" not in text
    # A group's body waits for its slots and starts the next copy, and only then runs its layers.
    [group] = [part for part in text.split("\n}\n") if "moejax_finish_fetch" in part]
    steps = re.findall(r'"moejax_(start|finish)_fetch"| (while)\(', group)
    assert [max(step) for step in steps][-1] == "while" and len(steps) == 5
    [layer] = [part for part in text.split("\n}\n") if "moejax_wait" in part]
    # From JAX 0.11 on, one that nothing runs beside is not split into a start and an end.
    assert len(re.findall(r" all-to-all(?:-start)?\(", layer)) == 4
    during = re.findall(r" all-to-all-start\((.*?) all-to-all-done\(", layer, re.DOTALL)
    assert any('"multiply_grouped"' in each and "moejax_wait" in each for each in during)
