import functools
import gc
import io
import json
import os
import sys
from unittest import mock

import hypothesis
import jax
import jaxlib
import pytest
import tiny
import tiny_families
from jax._src import compiler

import moejax
from moejax.cli import main
from moejax.engine import placements

os.environ["MOEJAX_NODES"] = "0"  # One node, so that pools are mapped on any machine.
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_disable_most_optimizations", True)  # Compiling is most of the tests' time.
# XLA's older emitters compile three times as fast. Processes that tests start inherit this.
OLD_EMITTERS = jaxlib.__version__.startswith("0.10.")
if OLD_EMITTERS:
    os.environ["XLA_FLAGS"] = (
        "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    )
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_rank_promotion", "raise")
placements._PATIENCE = 300  # Or on a busy machine, the clock would choose a mesh's plans.
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    """Tracing makes many objects, and the collector would scan all of JAX and torch for them."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["MOEJAX_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    tiny.granite().save_pretrained(folder)
    tiny.add_tokenizer(folder)
    return folder


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a family's tiny checkpoint."""
    root = tmp_path_factory.mktemp("families")
    return functools.cache(lambda name: tiny_families.save(root / name, name))


@pytest.fixture(scope="session")
def store(checkpoint, tmp_path_factory):
    return moejax.convert(checkpoint, tmp_path_factory.mktemp("store")).folder


@pytest.fixture(scope="session")
def original(checkpoint):
    return moejax.load(checkpoint)


@pytest.fixture(scope="session")
def model(store):
    return moejax.load(store, "cpu", threads=2)


@pytest.fixture(scope="class")
def optimized():
    """For tests of exact results or of large models, which must compile as users' programs do."""
    options = compiler.get_compile_options

    def as_usual(*arguments, env_options_overrides=None, **others):
        usual = {"xla_cpu_use_fusion_emitters": True} if OLD_EMITTERS else {}
        return options(
            *arguments, env_options_overrides=usual | (env_options_overrides or {}), **others
        )

    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()  # The levels round differently, so their programs must not be compared.
    with mock.patch.object(compiler, "get_compile_options", as_usual):
        yield
    jax.clear_caches()
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments, stdin=b"", status=0):
        monkeypatch.setattr(sys, "argv", ["moejax", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        output = capsys.readouterr()
        assert stop.value.code == status, output.err
        return (
            output.err
            if status
            else json.loads(output.out)
            if "--json" in arguments
            else output.out
        )

    return run


@pytest.fixture
def compilations():
    """The names of the programs that XLA is asked for during the test."""
    names = []

    def record(event, duration, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record)
    yield names
    jax.monitoring.unregister_event_duration_listener(record)
