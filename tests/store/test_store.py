import errno
import shutil
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tiny
from damage import copies_at_each_change, largest, truncate

import moejax
from moejax import InputError
from moejax.store.array_writer import save_arrays
from moejax.store.arrays import load_arrays
from moejax.store.verification import verify
from moejax.store.writer import StoreWriter

QUERY = "model.layers.1.self_attn.q_proj.weight"
IDS = tiny.tokens(9)


class Interrupt(BaseException):
    pass


def interrupt_at(step):
    def progress(task, done, total):
        if done == step:
            raise Interrupt

    return progress


def assert_same_model(folder, model):
    np.testing.assert_array_equal(moejax.load(folder).logits(IDS), model.logits(IDS))


def test_a_store_is_self_contained(checkpoint, model, tmp_path):
    source = tiny.copy(checkpoint, tmp_path)
    moejax.convert(source, tmp_path / "store")
    shutil.rmtree(source)
    moved = (tmp_path / "store").rename(tmp_path / "moved é")
    assert moejax.load(moved).generate("Hi", max_tokens=5) == model.generate("Hi", max_tokens=5)


@pytest.mark.parametrize("step", [2, 4])
def test_an_interrupted_conversion_never_loads_and_resumes(checkpoint, model, tmp_path, step):
    with pytest.raises(Interrupt):
        moejax.convert(checkpoint, tmp_path, progress=interrupt_at(step))
    with pytest.raises(InputError, match="half-written"):
        moejax.load(tmp_path)
    steps = []
    moejax.convert(checkpoint, tmp_path, progress=lambda task, done, total: steps.append(done))
    assert min(steps) == step
    assert_same_model(tmp_path, model)


def test_a_kill_while_finishing_leaves_nothing_once_rerun(checkpoint, store, tmp_path, monkeypatch):
    def names(folder):
        return tuple(sorted(path.name[:20] for path in folder.iterdir()))

    with pytest.raises(Interrupt):
        moejax.convert(checkpoint, folder := tmp_path / "store", progress=interrupt_at(4))
    with copies_at_each_change(folder, tmp_path, monkeypatch) as killed:
        moejax.convert(checkpoint, folder)
    states = {names(each): each for each in killed}
    assert any({"manifest.json", "unfinished.json", "work"} <= set(each) for each in states)
    for each in states.values():
        moejax.convert(checkpoint, each)
        assert names(each) == names(store) and not verify(each).damaged


def test_the_cache_drops_what_a_kill_left_and_a_users_work_folder_stays(checkpoint, tmp_path):
    folder = moejax.load(source := tiny.copy(checkpoint, tmp_path), "cpu").folder
    (folder / "work").mkdir()
    moejax.convert(source, folder)
    assert (folder / "work").exists()
    (folder / "unfinished.json").write_text("{}")
    assert moejax.load(source, "cpu", progress=interrupt_at(0)).folder == folder
    assert not (folder / "work").exists() and not (folder / "unfinished.json").exists()


def test_a_layer_resumes_in_pieces_of_another_size(checkpoint, model, tmp_path, monkeypatch):
    def interrupt(task, done, total):
        if task == "The vocabulary" and done > 420:
            raise Interrupt

    monkeypatch.setattr("moejax.store.schedule._COMMIT_SECONDS", 0)
    monkeypatch.setattr("moejax.resplit.quantize._PIECE_WEIGHTS", 1)
    with pytest.raises(Interrupt):
        moejax.convert(checkpoint, tmp_path, threads=2, progress=interrupt)
    written, write = [], StoreWriter.write
    monkeypatch.setattr(StoreWriter, "write", lambda *a: written.append(a[1::3]) or write(*a))
    moejax.convert(checkpoint, tmp_path, threads=1)
    assert sorted(written) == [("head", row) for row in range(64, 301, 32)]
    assert_same_model(tmp_path, model)


def test_arrays_are_orbaxs_own_and_load_without_a_copy(tmp_path, monkeypatch):
    monkeypatch.setattr("moejax.store.array_writer._CHUNK_BYTES", 4096)
    arrays = {"a": np.arange(9009, dtype=np.float32).reshape(3, 91, 33), "b": np.zeros(5, np.uint8)}
    save_arrays(tmp_path / "ours", arrays)
    ocp.PyTreeCheckpointer().save(tmp_path / "theirs", arrays)
    np.testing.assert_equal(ocp.PyTreeCheckpointer().restore(tmp_path / "ours"), arrays)
    for name in ("ours", "theirs"):
        np.testing.assert_equal(loaded := load_arrays(tmp_path / name), arrays)
        assert jax.device_put(loaded["a"]).unsafe_buffer_pointer() == loaded["a"].ctypes.data


def test_a_changed_source_restarts_the_conversion(checkpoint, model, tmp_path):
    source = tiny.copy(checkpoint, tmp_path)
    tiny.granite(seed=1).save_pretrained(source)
    with pytest.raises(Interrupt):
        moejax.convert(source, tmp_path / "store", progress=interrupt_at(2))
    shutil.copy(checkpoint / "model.safetensors", source)
    moejax.convert(source, tmp_path / "store")
    assert_same_model(tmp_path / "store", model)


@pytest.mark.usefixtures("own_cache")
def test_the_cache_converts_once_even_for_two_callers_at_once(checkpoint, model, tmp_path):
    source, starts, both = tiny.copy(checkpoint, tmp_path), [], threading.Barrier(2)

    def load(_):
        both.wait()
        return moejax.load(source, "cpu", progress=lambda *report: starts.append(report)).folder

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(load, range(2))
    assert first == second == moejax.load(source, "cpu", progress=interrupt_at(0)).folder
    assert starts.count(("Converting", 0, 4)) == 1
    assert_same_model(first, model)


def test_conversion_holds_only_a_few_experts(tmp_path):
    tiny.granite(num_local_experts=128, intermediate_size=128, num_hidden_layers=1).save_pretrained(
        tmp_path / "wide"
    )
    peaks = []
    tracemalloc.start()
    try:
        moejax.convert(
            tmp_path / "wide",
            tmp_path / "store",
            progress=lambda *_: peaks.append(tracemalloc.get_traced_memory()[1]),
        )
    finally:
        tracemalloc.stop()
    assert peaks[-1] < (tmp_path / "wide/model.safetensors").stat().st_size / 8


@pytest.mark.parametrize("occupant", ["notes", "checkpoint", "store", "unfinished"])
def test_an_occupied_folder_is_left_alone(checkpoint, store, tmp_path, occupant):
    folder = tmp_path / "copy"
    if occupant == "notes":
        folder.mkdir()
        (folder / "manifest.json").write_text('{"mine": true}')
    elif occupant == "unfinished":
        with pytest.raises(Interrupt):
            moejax.convert(checkpoint, folder, progress=interrupt_at(1))
    else:
        tiny.copy(checkpoint if occupant == "checkpoint" else store, tmp_path)
    (recipe := tmp_path / "r.toml").write_text("base=4\ndown_low=4\ndense=8\nvocabulary=8")
    before = tiny.snapshot(folder)
    with pytest.raises(InputError, match="holds"):
        moejax.convert(checkpoint, folder, recipe)
    assert tiny.snapshot(folder) == before


def test_a_full_disk_is_named_and_the_work_is_kept(checkpoint, model, tmp_path, monkeypatch):
    usage, write = shutil.disk_usage(tmp_path), StoreWriter.write

    def fill_up(self, *arguments):
        if self.steps_done == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
        with pytest.raises(InputError, match="not enough disk space"):
            moejax.convert(checkpoint, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(StoreWriter, "write", fill_up)
        with pytest.raises(InputError, match=r"No space left on device.*resume"):
            moejax.convert(checkpoint, tmp_path)
    moejax.convert(checkpoint, tmp_path, progress=interrupt_at(0))
    assert_same_model(tmp_path, model)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop(QUERY), f"lacks the tensor {QUERY}"),
        (lambda t: t.update({QUERY: t[QUERY][1:]}), rf"{QUERY} has shape \(95, 96\)"),
        (lambda t: t.update({QUERY: t[QUERY] * np.nan}), f"{QUERY} holds NaN"),
        (lambda t: t.update({QUERY: t[QUERY].astype(np.int8)}), f"{QUERY} is I8"),
        (lambda t: t.update(extra=t[QUERY]), "tensor extra is not part of the model"),
    ],
)
def test_bad_tensors(checkpoint, tmp_path, edit, message):
    source = tiny.copy(checkpoint, tmp_path)
    tiny.edit_tensors(source, edit)
    for backend in ("cpu", "reference"):
        with pytest.raises(InputError, match=message):
            moejax.load(source, backend)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, "family 'llama' is not supported"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu' is not supported"),
        ({"attention_bias": True}, "lacks the tensor .*q_proj.bias"),
        ({"rope_scaling": {"type": "llama3"}}, "rope_scaling.type = 'llama3'"),
        ({"num_experts_per_tok": 8}, "cannot use 8 of 7 experts"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs.*tie_word_embeddings"),
    ],
)
def test_bad_configs(checkpoint, tmp_path, changes, message):
    source = tiny.copy(checkpoint, tmp_path)
    tiny.edit_json(source / "config.json", **changes)
    with pytest.raises(InputError, match=message):
        moejax.load(source)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: truncate(s / "experts/down.bin"), "down.bin is truncated"),
        (lambda s: truncate(largest(s / "dense")), "is truncated"),
        (lambda s: (s / "experts/neurons.bin").unlink(), "neurons.bin is missing"),
        (lambda s: (s / "tokenizer.json").unlink(), "tokenizer.json is missing"),
        (lambda s: truncate(s / "manifest.json"), "not valid JSON"),
        (lambda s: tiny.edit_json(s / "manifest.json", version=3), "from a newer moejax"),
        (lambda s: tiny.edit_json(s / "config.json", num_hidden_layers=2), "do not match"),
    ],
)
def test_damaged_stores(store, tmp_path, damage, message):
    damage(copy := tiny.copy(store, tmp_path))
    with pytest.raises(InputError, match=message):
        moejax.load(copy)


def test_things_that_are_not_models(checkpoint, tmp_path):
    truncate((source := tiny.copy(checkpoint, tmp_path)) / "model.safetensors")
    for name, message in [
        (source, "truncated or damaged"),
        (tmp_path, "no config.json"),
        (source / "config.json", "is a file"),
        (str(tmp_path / "absent"), "neither a folder nor a hub id"),
    ]:
        with pytest.raises(InputError, match=message):
            moejax.load(name)
