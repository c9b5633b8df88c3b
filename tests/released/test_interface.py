"""Whatever the release documented still works. Anything may be added beside it."""

import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
import released_stores as stores
import released_surface as surface
import tiny

import moejax

CALLS, COMMANDS, EXAMPLES, NAMES, OUTLINES = (
    stores.read(f"{name}.json") for name in ("calls", "commands", "examples", "names", "outlines")
)
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def cases(names, slow):
    return [pytest.param(n, marks=[pytest.mark.exhaustive] * (n in slow)) for n in names]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return surface.Workspace(tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def commands():
    return surface.commands()


def test_names_and_constants():
    assert set(NAMES["names"]) <= set(moejax.__all__)
    assert [name for name in NAMES["names"] if not hasattr(moejax, name)] == []
    assert {name: getattr(moejax, name) for name in NAMES["constants"]} == NAMES["constants"]
    assert issubclass(moejax.InputError, ValueError) and issubclass(moejax.HostError, Exception)
    for gate in (moejax.Top, moejax.Threshold, moejax.Impact, moejax.Averaged):
        assert issubclass(gate, moejax.Gate)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_takes_what_it_took(name):
    """What goes into a `**` parameter has no name here, so the probes pass those keywords."""
    present = surface.signature(name)
    by_name = {each["name"]: each for each in present}
    for place, old in enumerate(CALLS[name]):
        if old["kind"] == "VAR_POSITIONAL":
            assert present[place]["kind"] == old["kind"]
        elif old["kind"] != "VAR_KEYWORD":
            new = by_name[old["name"]]
            if old["kind"] == "KEYWORD_ONLY":
                assert new["kind"] in ("KEYWORD_ONLY", "POSITIONAL_OR_KEYWORD")
            else:
                assert (present.index(new), new["kind"]) == (place, old["kind"]), old["name"]
            # A larger default cache takes every prompt that the old one took.
            if "default" in old and (name, old["name"]) != ("moejax:Hybrid", "cache_tokens"):
                assert new.get("default", ...) == old["default"], old["name"]
    required = [
        {each["name"] for each in one if each["required"]} for one in (present, CALLS[name])
    ]
    assert required[0] <= required[1]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_takes_what_it_took(commands, name):
    present, released = commands[name], COMMANDS[name]
    for option, traits in released.items():
        # How often tokens are sent changes no result, so that default may be tuned.
        free = {"required", "default"} if option == "--run-seconds" else {"required"}
        kept = {key: value for key, value in traits.items() if key not in free}
        assert kept.items() <= present[option].items(), option
    required = [{key for key in one if one[key]["required"]} for one in (present, released)]
    assert required[0] <= required[1]


@pytest.mark.parametrize("name", cases(OUTLINES, surface.SLOW))
def test_a_result_has_what_it_had(workspace, run, name):
    workspace.run = run
    assert sorted(set(OUTLINES[name]) - surface.PROBES[name](workspace)) == []


def test_the_options_of_a_reply(workspace):
    def reply(**options):
        return workspace.model.generate([1, 2], max_tokens=8, ignore_stop=True, **options)

    greedy, hot = reply(), {"temperature": 50.0}
    assert greedy == reply(temperature=0, seed=1, chat=False, stop=None, gate="all")
    assert greedy != reply(**hot) == reply(**hot, seed=0) != reply(**hot, seed=1)
    assert greedy == reply(**hot, top_k=1) == reply(**hot, top_p=1e-6) == reply(**hot, min_p=1.0)
    assert greedy == reply(gate=workspace.model.new_context("all"))


def test_mistakes(workspace, run):
    with pytest.raises(moejax.InputError, match="nonsense"):
        workspace.model.gate("nonsense")
    error = run("generate", workspace.store, "Hi", "--gate", "nonsense", status=2)
    assert "nonsense" in error and error.count("\n") == 1


@pytest.mark.parametrize("name", ["vanilla", "eplb:1:5", "offload:10", "vexpert", "exact"])
@pytest.mark.exhaustive
def test_policies_by_name(workspace, name):
    result = moejax.replay(workspace.trace, name, devices=2, order="recorded", tokens=16)
    assert (result.tokens.sum(axis=2) == 16 * 3).all()


def test_shipped_settings_by_name():
    for recipe in ("default", "quality", "paper", "unsplit", "separate"):
        assert moejax.plan("qwen3-235b", "paper", recipe=recipe).fits
    for hardware in ("paper-4090", "paper-h100", "desktop"):
        assert moejax.plan("qwen3-235b", hardware).estimates
    for shape in ("deepseek-v3", "deepseek-r1", "deepseek-v3.1", "kimi-k2"):
        assert moejax.plan(shape, "paper-h100").fits
    for baseline in ("ktransformers", "hybrimoe", "apex-c", "apex-g"):
        assert moejax.Hybrid(baseline=baseline).baseline == baseline


@pytest.mark.parametrize(
    ("variable", "inner"),
    [("MOEJAX_CACHE", ""), ("XDG_CACHE_HOME", "moejax"), ("HOME", ".cache/moejax")],
)
def test_variables_that_place_the_cache(tmp_path, monkeypatch, variable, inner):
    for name in ("MOEJAX_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    (tmp_path / inner).mkdir(parents=True, exist_ok=True)
    profile = shutil.copy(stores.FIXTURES / "hardware.toml", tmp_path / inner)
    own, named = (moejax.plan(stores.FIXTURES / "checkpoint", each) for each in (None, profile))
    assert own.summary()["estimates"] == named.summary()["estimates"]


def test_the_variable_that_names_the_instruction_set(workspace, monkeypatch):
    monkeypatch.setenv("MOEJAX_ISA", "abacus")
    with pytest.raises(moejax.InputError, match="abacus"):
        moejax.load(workspace.store, "cpu")


@pytest.mark.exhaustive
def test_the_variable_that_lists_the_nodes(workspace):
    """A process reads it only once."""
    command = [sys.executable, "-m", "moejax", "generate", workspace.store, "Hi"]
    environment = os.environ | {"MOEJAX_NODES": "many", "JAX_PLATFORMS": "cpu"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 2 and "MOEJAX_NODES" in result.stderr


def test_the_manuals_imports():
    lines = {line for page in EXAMPLES.values() for line in page if line.startswith("from moejax")}
    exec("\n".join(lines), names := {})
    assert {"MoejaxLM", "FAMILIES", "Router", "HubConfig", "codebooks", "Spatial"} <= names.keys()


@pytest.fixture
def example(request, tmp_path, monkeypatch):
    """Runs the Python of a page as it was released, whatever the manual says now."""
    monkeypatch.chdir(tmp_path)

    def example(page):
        source = "\n".join(EXAMPLES[page])
        if GRANITE in source:
            source = source.replace(GRANITE, str(request.getfixturevalue("checkpoint")))
        if "granite-split" in source:
            shutil.copytree(request.getfixturevalue("store"), "granite-split")
        exec(compile(source, page, "exec"), names := {"moejax": moejax, "jax": jax})
        return names

    return example


def test_the_example_of_a_family(example, workspace, tmp_path):
    families, folder = example("models.md")["FAMILIES"], tiny.copy(workspace.checkpoint, tmp_path)
    try:
        plans = []
        for name in ("my_moe", "olmoe"):
            tiny.edit_json(folder / "config.json", model_type=name, num_experts=5)
            plans.append(moejax.plan(folder, "desktop").summary())
    finally:
        del families["my_moe"]
    assert plans[0] == plans[1]


def test_the_example_of_a_policy(example, capsys):
    for name, hot in [("prose.npz", 0), ("code.npz", 9)]:
        np.savez(name, topk_ids=np.array([*range(16), *[hot] * 16]).reshape(-1, 1, 1))
    example("balance.md")
    vanilla, own = map(float, capsys.readouterr().out.split())
    assert own > 2 * vanilla


@pytest.mark.exhaustive
def test_the_example_of_a_format(example):
    names = example("formats.md")
    del names["codebooks"]()["2.5+2"]
    assert np.isfinite(moejax.load(names["store"].folder).logits([1, 2])).all()


@pytest.mark.exhaustive
def test_the_examples_of_gates(example, tmp_path):
    for seed, name in enumerate(["calibration.txt", "test.txt"]):
        (tmp_path / name).write_text(tiny.text(250, seed))
    names = example("gates.md")
    assert isinstance(names["gate"], names["Loudest"]) and names["gate"].level != 1


@pytest.mark.exhaustive
def test_the_examples_that_generate(example, capsys):
    example("README.md")
    assert capsys.readouterr().out.strip()
    assert example("python.md")["refined"].shape == (32, 3, 2, 4)


@pytest.mark.exhaustive
def test_the_example_of_a_device(example):
    logits = example("gpu.md")["logits"]
    assert logits.shape == (1, tiny.VOCABULARY) and np.isfinite(logits).all()


@pytest.mark.exhaustive
def test_the_example_of_a_mesh(example):
    assert [type(reply) for reply in example("clusters.md")["replies"]] == [str, str]
