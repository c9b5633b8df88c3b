import itertools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from programs import DEEPSEEK, GRANITE, QWEN3, ParallelPrograms, Programs, shipped, words_shape
from targets import compile_for, described, gpu_mesh, spilled_bytes

import moejax
from host_ffi.library import library
from kernels_pallas.attention import Attending
from kernels_pallas.choosing import MOST_SCORES
from kernels_pallas.kernels import Kernels
from kernels_pallas.recurrences import Recurring
from moejax.backends.hybrid.block_table import blocks_for
from moejax.engine.mesh_loading import Parallel
from moejax.models.shapes import UNLIMITED
from moejax.resplit.codebooks import codebooks, distinct_formats
from moejax.resplit.formats import Layout
from moejax.umia.calibration import NeuronLevels


@pytest.mark.every_gpu
def test_the_exchange_kernels_assemble(capability):
    spills = spilled_bytes(library().moejax_cuda_kernels().decode(), capability)
    assert spills == dict.fromkeys(["submit", "wait"], 0)


def compile_product(capability, layout, tokens):
    """The stack needs 64-bit offsets."""
    mesh, kernels = gpu_mesh(capability), Kernels("pallas", blocks_for(capability))
    stack = described(mesh, words_shape(layout, 1024), jnp.uint32)
    inputs = described(mesh, (tokens, 2)), described(mesh, (tokens, layout.columns), jnp.float32)
    multiply = jax.jit(lambda *operands: kernels.multiply(layout.tiling, *operands, distinct=2))
    return compile_for(mesh, multiply, stack, *inputs).kernels


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.every_gpu] * (n == "4")) for n in distinct_formats()],
)
def test_every_format_fits_the_registers(capability, name):
    layout = Layout(4100, 7000, distinct_formats()[name])  # Both end inside a block.
    [vectors] = compile_product(capability, layout, 1)["multiply_vectors"]
    [grouped] = compile_product(capability, layout, 70)["multiply_grouped"]
    assert "mma" in vectors.ptx and "mma" in grouped.ptx


@pytest.mark.every_gpu
def test_instructions_for_a_weight_of_the_base(capability, record_property):
    """In one pass of its loop, a thread has 128 weights of each of four rows."""
    layout = Layout(3072, 8192, codebooks()["2"].formats[0])
    [kernel] = compile_product(capability, layout, 1)["multiply_vectors"]
    loops = re.findall(
        r"^(\.L_x_\d+):(?=(.*?)BRA(?:\.U)? [^\n]*\(\1\))", kernel.machine_code, re.M | re.S
    )
    [loop] = [body for _, body in loops if "MMA" in body]
    assert loop.count("MMA") == 4 * 128 * 2 // 16 and ".128" in loop
    record_property("instructions", count := len(re.findall(r"/\*\w{4}\*/", loop)) / (4 * 128))
    assert count <= 1.5


@pytest.mark.every_gpu
def test_the_kernels_of_dense_prefill(capability):
    mesh, kernels = gpu_mesh(capability), Kernels("pallas", blocks_for(capability))
    layout, x = (
        Layout(4096, 4096, distinct_formats()["4"]),
        described(mesh, (512, 4096), jnp.float32),
    )

    def multiply(stack, floats, x):
        index = jnp.int32(1)
        return kernels.multiply_dense(layout.tiling, stack, index, x), kernels.multiply_floats(
            floats, index, x
        )

    stack = described(mesh, words_shape(layout, 2), jnp.uint32)
    compiled = compile_for(
        mesh, jax.jit(multiply), stack, described(mesh, (2, 64, 4096), jnp.float32), x
    )
    [unpack], [product] = compiled.kernels["unpack"], compiled.kernels["multiply_grouped"]
    assert "prmt" in unpack.ptx and "prmt" not in product.ptx


@pytest.mark.parametrize(
    ("tokens", "sharing", "planes", "width", "listed"),
    [
        (3, 3, 2, 16, False),
        (100, 2, 2, 64, False),
        (100, 8, 2, 128, False),
        (100, 7, 2, 256, False),
        (100, 8, 2, 512, False),
        (1, 128, 1, 512, False),
        (100, 12, 2, 256, True),
        (100, 128, 1, 512, True),
    ],
)
def test_attention_fits_the_registers(capability, tokens, sharing, planes, width, listed):
    mesh, kernels = gpu_mesh(capability), Kernels("pallas", blocks_for(capability))
    entry, positions = width + 64 * (planes == 1), described(mesh, (tokens,))
    pages = described(mesh, (2, 2, 8, planes, 128, entry), jnp.float16)
    queries = described(mesh, (tokens, 2, sharing, entry), jnp.float16)
    where = described(mesh, (1,)), described(mesh, (tokens, 2051) if listed else (1, 8))
    window = UNLIMITED if listed else 300
    job = Attending(pages, *where, queries, positions, positions, width, window, listed)
    [kernel] = compile_for(mesh, jax.jit(lambda job: kernels.attend(job)), job).kernels["attend"]
    assert not re.search(r"bar.sync\s+%", kernel.ptx)  # That would reserve every barrier.


@pytest.mark.parametrize(("heads", "width"), [(4, 128), (64, 128), (32, 256)])
def test_an_indexer_fits_the_registers(capability, heads, width):
    """At a million positions, with no more than the scores in memory."""
    mesh, kernels = gpu_mesh(capability), Kernels("pallas", blocks_for(capability))
    pages = described(mesh, (2, 1, 8192, 1, 128, width), jnp.float16)
    queries, each = described(mesh, (512, 1, heads, width), jnp.float16), described(mesh, (512,))
    job = Attending(
        pages, described(mesh, (1,)), described(mesh, (1, 8192)), queries, each, each, width
    )
    choose = jax.jit(lambda job, weights: kernels.choose(job, weights, 1, 2048))
    compiled = compile_for(mesh, choose, job, described(mesh, (512, heads), jnp.float32))
    assert compiled.executable.memory_analysis().temp_size_in_bytes <= 1.1 * 4 * MOST_SCORES


@pytest.mark.parametrize("decays", [1, 128])
def test_the_delta_rule_fits_the_registers(capability, decays):
    mesh, kernels = gpu_mesh(capability), Kernels("pallas", blocks_for(capability))
    shapes = (2, 64, 4, 128, 128), (512, 3 * 64 * 128), (512, 64, decays), (512, 64)
    state, *operands = (described(mesh, shape, jnp.float32) for shape in shapes)
    job = Recurring(state, *(described(mesh, each) for each in [(1,), (4, 1), (512,), (512,)]))
    rule = jax.jit(lambda *operands: kernels.delta_rule(*operands))
    [kernel] = compile_for(mesh, rule, job, *operands).kernels["delta_rule"]
    assert ".local" not in kernel.ptx


def layer_of(text):
    """The instructions of the computation that runs a layer, in their scheduled order."""
    assert "is_scheduled=true" in text
    [body] = [part for part in text.split("\n}\n") if re.search("moejax_(wait|finish_fetch)", part)]
    return body.strip().splitlines()[1:]


def calls_in(lines):
    pattern = r'target="moejax_(\w+)"|target="mosaic_gpu_v2".*?op_name="[^"]*?(\w+)/\w+"'
    return [max(found) for line in lines for found in re.findall(pattern, line)]


@pytest.mark.parametrize("gate", [pytest.param("top", marks=pytest.mark.every_gpu), "neurons"])
def test_a_decode_layer_is_one_graph_of_few_launches(capability, record_property, gate):
    mesh, settings = gpu_mesh(capability), moejax.Hybrid(device_memory="100%", long_prompt=0)
    programs = Programs(QWEN3, settings, mesh, capability)
    gates = {"top": moejax.Top(2), "neurons": moejax.Neurons(layer_gains=np.ones(94, np.float32))}
    compiled = compile_for(mesh, *programs.decode(gates[gate]))
    free = r" (parameter|get-tuple-element|tuple|bitcast|constant|after-all)\("
    launches = [
        line for line in layer_of(compiled.executable.as_text()) if not re.search(free, line)
    ]
    before = list(itertools.takewhile(lambda line: "moejax_submit" not in line, launches))
    record_property("launches", (len(launches), len(before)))
    most, most_before = (24, 16) if gate == "top" else (26, 18)  # The mask takes a few more.
    assert len(launches) <= most and len(before) <= most_before
    assert check_program(programs, compiled, capability) == (
        ["multiply", "submit", *["multiply"] * (2 if gate == "top" else 1), "wait"]
    )
    assert_the_host_waits_only_between_steps(compiled)
    assert_a_layer_is_one_graph(compiled)


def assert_a_layer_is_one_graph(compiled):
    layer = re.search(r"^( +)body:\n((?:\1 .*\n)*)", compiled.thunks.partition("body:")[2], re.M)[2]
    assert layer.count("kCommandBuffer") == 1 and layer.lstrip().startswith("000: kCommandBuffer")


def assert_the_host_waits_only_between_steps(compiled):
    """XLA reads back the condition of a branch, and of a loop whose length it does not know."""
    text = compiled.executable.as_text()
    unknown = [line for line in re.findall(r" while\(.*", text) if "known_trip_count" not in line]
    assert len(unknown) == 1 and " conditional(" not in text


def test_a_batch_is_sampled_on_the_device(capability):
    mesh, settings = gpu_mesh(capability), moejax.Hybrid(device_memory="100%", long_prompt=0)
    programs = Programs(GRANITE, settings, mesh, capability, sequences=8)
    assert_the_host_waits_only_between_steps(compile_for(mesh, *programs.decode(moejax.Top(2))))


def test_a_gates_state_keeps_a_decode_layer_in_one_graph(capability):
    mesh, settings = gpu_mesh(capability), moejax.Hybrid(device_memory="100%", long_prompt=0)
    programs = Programs(GRANITE, settings, mesh, capability, sequences=2)
    levels = NeuronLevels(np.ones(24, np.float32), np.ones(9, np.float32))
    programs.make_room_for(gate := levels.paced(0.02))
    compiled = compile_for(mesh, *programs.decode(gate))
    assert check_program(programs, compiled, capability)[1::2] == ["submit", "wait"]
    assert_the_host_waits_only_between_steps(compiled)
    assert_a_layer_is_one_graph(compiled)


def test_forks_and_cuts_copy_single_pages(capability):
    mesh, settings = gpu_mesh(capability), moejax.Hybrid(long_prompt=0)
    programs = Programs(GRANITE, settings, mesh, capability, sequences=4)
    memory = compile_for(mesh, *programs.fork()).executable.memory_analysis()
    [pages] = programs.cache.arrays.values()
    assert memory.alias_size_in_bytes >= 2 * pages.size
    assert memory.temp_size_in_bytes < 1.5 * 2 * pages.size / pages.shape[2]


def assert_nothing_large_is_copied(text):
    # Weights are the only large arrays of uint32, and the cache the only one of float16.
    for shape, source in re.findall(
        r"= (?:u32|f16)\[([\d,]+)\]\S* (?:copy|transpose)\((\S+)", text
    ):
        assert math.prod(map(int, shape.split(","))) < 2**23 or source.startswith("%broadcast")
    assert not re.search(
        r"= (u32\[\d+,\d+,\d{3,}|f16\[\d+,\d+,\d+,[12],128)\S* dynamic-slice", text
    )


def check_memory(programs, compiled, capability):
    text = compiled.executable.as_text()
    spills = [each for ptx in compiled.fusions for each in spilled_bytes(ptx, capability).items()]
    assert not [each for each in spills if each[1]]
    targets = set(re.findall(r'custom_call_target="([^"]+)"', text))
    assert all(re.match(r"moejax_|mosaic_gpu|__cublas|xla.gpu.ext.cub", t) for t in targets)

    assert_nothing_large_is_copied(text)
    memory, arrays = compiled.executable.memory_analysis(), programs.cache.arrays.values()
    assert (
        memory.alias_size_in_bytes
        >= sum(a.size * a.dtype.itemsize for a in arrays) / programs.plan.division.devices
    )
    assert memory.temp_size_in_bytes <= programs.plan.working_bytes


def check_program(programs, compiled, capability):
    """Returns the order of a layer's exchanges and products, from its router on."""
    check_memory(programs, compiled, capability)
    names = calls_in(layer_of(compiled.executable.as_text()))
    after_router = names[names.index("route") + 1 :]
    return [name.partition("_")[0] for name in after_router if name not in ("activate", "unpack")]


@pytest.mark.parametrize(
    ("architecture", "phase", "with_norms", "share"),
    [
        (GRANITE, "prefill", False, "100%"),
        (DEEPSEEK, "decode", True, "25%"),
        (DEEPSEEK, "prefill", True, "100%"),
    ],
    ids=["granite-prefill", "deepseek-decode", "deepseek-prefill"],
)
def test_whole_programs(capability, architecture, phase, with_norms, share):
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


# A model, the tokens of a step, and the kernels that it must have beyond those of every model.
_SPARSE = {"score_keys", "keep_best", "list_entries"}
_MECHANISMS = [
    ("glm-5.3-flash", 1, _SPARSE | {"convolve", "delta_rule", "pool", "stream_weights"}),
    ("qwen3.8-flash-next", 1, _SPARSE | {"convolve", "delta_rule", "pool", "start_fetch"}),
    ("deepseek-v4-flash", 1, _SPARSE | {"pool", "stream_weights"}),
    ("gpt-oss-20b", 1, set()),
    ("gemma-4-26b", 1, set()),
    ("qwen3.5-35b", 512, {"convolve", "delta_rule"}),
    ("glm-5.2", 512, _SPARSE),
    ("deepseek-v4-flash", 512, _SPARSE),
]


@pytest.mark.parametrize(
    ("name", "tokens", "kernels"),
    [
        pytest.param(*case, id=f"{case[0]}-{case[1]}", marks=[pytest.mark.exhaustive] * (n > 0))
        for n, case in enumerate(_MECHANISMS)
    ],
)
def test_every_mechanism_at_a_long_context(capability, name, tokens, kernels):
    mesh, gate = gpu_mesh(capability), moejax.Top(2)
    settings = moejax.Hybrid(long_prompt=0, cache_tokens=2**17)
    programs = Programs(shipped(name), settings, mesh, capability)
    program = programs.decode(gate) if tokens == 1 else programs.prefill(gate, tokens)
    compiled = compile_for(mesh, *program)
    text = compiled.executable.as_text()
    check_memory(programs, compiled, capability)
    assert kernels <= set(calls_in(text.splitlines()))
    for state in programs.cache.arrays.values():
        assert not re.search(rf"\[{','.join(map(str, state.shape))}\]\S* copy\(", text)
    if tokens == 1:  # A prompt's kernels are long enough to need no CUDA graph.
        outside = [kind for kind in compiled.parents_of("kCustomCall") if kind != "kCommandBuffer"]
        assert len(outside) == 2 * ("start_fetch" in kernels)
        assert not list(compiled.parents_of("kDynamicSliceFusion"))
        assert_the_host_waits_only_between_steps(compiled)


def test_a_long_prompt_streams_on_two_gpus(capability, monkeypatch):
    monkeypatch.setattr(moejax.Hybrid, "recipe", "by-expert")  # Records stay on the host.
    mesh, settings = gpu_mesh(capability, devices=2), moejax.Hybrid(devices=2, long_prompt=2048)
    programs = Programs(DEEPSEEK, settings, mesh, capability)
    compiled = compile_for(mesh, *programs.prefill(moejax.Top(2), 4096))
    order = check_program(programs, compiled, capability)
    assert order[:-6].count("start") == 2 and order[-6:] == ["multiply"] * 6


def test_two_gpus_decode_and_sample(capability):
    mesh, settings = gpu_mesh(capability, devices=2), moejax.Hybrid(devices=2, long_prompt=0)
    programs = Programs(GRANITE, settings, mesh, capability)
    text = compile_for(mesh, *programs.decode(moejax.Top(2))).executable.as_text()
    assert_nothing_large_is_copied(text)
    assert "least_kept" in calls_in(text.splitlines())


def test_fetching_misses_and_refilling_slots(capability):
    mesh, settings = gpu_mesh(capability), moejax.Hybrid(baseline="apex-g", device_memory="50%")
    programs = Programs(GRANITE, settings, mesh, capability)
    order = check_program(programs, compile_for(mesh, *programs.decode(moejax.Top(2))), capability)
    assert order.count("start") == order.count("finish") == 4 and "submit" not in order
    refill = compile_for(mesh, *programs.refill()).executable
    assert_nothing_large_is_copied(refill.as_text())
    assert refill.memory_analysis().temp_size_in_bytes < 2**20


def decode_on_four_gpus(capability, parallel):
    """Checks what holds with any settings, and returns the part for a layer of experts."""
    programs = ParallelPrograms(DEEPSEEK, parallel, gpu_mesh(capability, devices=4), capability)
    text = compile_for(programs._mesh, *programs.decode(moejax.Top(2))).executable.as_text()
    [layer] = [part for part in text.split("\n}\n") if "moejax_wait" in part]
    assert_nothing_large_is_copied(text)
    assert "callback" not in text
    # A group's body waits for its slots and starts the next copy, and only then runs its layers.
    [group] = [part for part in text.split("\n}\n") if "moejax_finish_fetch" in part]
    steps = re.findall(r'"moejax_(start|finish)_fetch"| (while)\(', group)
    assert [max(step) for step in steps][-1] == "while" and len(steps) == 5
    assert "level" in calls_in(layer.splitlines())
    assert all("known_trip_count" in line for line in re.findall(r" while\(.*", text))
    assert " conditional(" not in text
    return layer


def test_halves_travel_while_experts_run(capability, request):
    layer = decode_on_four_gpus(capability, Parallel(overlap=True))
    # One that nothing runs beside is not split into a start and an end.
    assert len(re.findall(r" all-to-all(?:-start)?\(", layer)) == 4
    during = re.findall(r" all-to-all-start\((.*?) all-to-all-done\(", layer, re.DOTALL)
    reason = "for sm_89, XLA overlaps nothing, though it could at least overlap the shared expert"
    request.applymarker(pytest.mark.xfail(capability == 89, reason=reason, strict=True))
    wanted = {"multiply_grouped", "wait"} if capability == 90 else {"multiply_grouped"}
    assert any(wanted <= {*calls_in(each.splitlines())} for each in during)


def test_expert_parallelism_on_four_gpus(capability):
    layer = decode_on_four_gpus(capability, Parallel())
    exchanges = r" ragged-all-to-all(?:-start)?\(|ragged.all.to.all\S* = .* async-start"
    assert len(re.findall(exchanges, layer)) == 2
