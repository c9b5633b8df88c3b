"""Changes to a source that leave its weights alone, and edits of a store."""

import json
import os
import shutil
import warnings
from pathlib import Path

import damage
import pytest
import tiny

import moejax
from moejax import InputError
from moejax.store.split import SplitStore
from moejax.store.verification import verify
from moejax.store.writer import StoreWriter

RELEASED = Path(__file__).parents[1] / "released/f390609/plain"
HELLO = [{"role": "user", "content": "Hi"}]
TEMPLATE, FOR_TOOLS = "chat_template.jinja", "additional_chat_templates/tool_use.jinja"


@pytest.fixture
def source(checkpoint, tmp_path, own_cache):
    return tiny.copy(checkpoint, tmp_path)


@pytest.fixture(params=["cache", "output"])
def update(request, tmp_path):
    """Gives the folder of a source's store."""
    if request.param == "cache":
        return lambda source: moejax.load(source, "cpu").folder
    return lambda source: moejax.convert(source, tmp_path / "store").folder


def change_weights(source):
    """In place, and with the old size and time."""
    stat = (path := source / "model.safetensors").stat()
    damage.flip(path, 1 - 3.5 / stat.st_size)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def test_a_store_follows_its_source_without_converting(source, update, tmp_path, monkeypatch):
    identity = SplitStore(folder := update(source)).identity
    monkeypatch.delattr(StoreWriter, "write")
    (source / "model.safetensors").touch()
    (source / FOR_TOOLS).parent.mkdir()
    for name in TEMPLATE, FOR_TOOLS:
        (source / name).write_text("New")
    tiny.edit_json(source / "tokenizer.json", padding=None)
    (source / "generation_config.json").unlink()
    assert update(source) == folder and SplitStore(folder).identity == identity
    assert moejax.load(folder).tokenizer.render(HELLO) == "New"
    assert (folder / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    assert (folder / FOR_TOOLS).exists() and not (folder / "generation_config.json").exists()
    other = shutil.copytree(source, tmp_path / "elsewhere", copy_function=shutil.copyfile)
    tiny.edit_json(other / "config.json", max_position_embeddings=77)
    assert SplitStore(second := update(other)).architecture.context == 77
    assert (second / "experts/down.bin").samefile(folder / "experts/down.bin")
    assert not (verify(second).damaged or verify(second).edited)


def test_an_edit_outlasts_a_change_of_the_source(source, update):
    (source / TEMPLATE).write_text("First")
    (template := update(source) / TEMPLATE).write_text("Mine")
    with warnings.catch_warnings(action="error", category=UserWarning):
        update(source)
    (source / TEMPLATE).write_text("Second")
    with pytest.warns(UserWarning, match="your edit .* is kept"):
        update(source)
    assert template.read_text() == "Mine"
    template.unlink()
    update(source)
    assert template.read_text() == "Second"


def test_a_kill_during_an_update_leaves_a_store(source, tmp_path, monkeypatch):
    (source / TEMPLATE).write_text("Old")
    folder = moejax.convert(source, tmp_path / "store").folder
    (source / TEMPLATE).unlink()
    tiny.edit_json(source / "tokenizer.json", padding=None)
    with damage.copies_at_each_change(folder, tmp_path, monkeypatch) as killed:
        moejax.convert(source, folder)
    assert len(killed) >= 6
    for each in killed:
        assert not verify(each).damaged
        moejax.convert(source, each)
        assert SplitStore(each).manifest == SplitStore(folder).manifest
        assert len(damage.files(each)) == len(damage.files(folder))


def test_a_cached_store_goes_only_once_its_successor_is_whole(source, tmp_path, monkeypatch):
    first = moejax.load(source, "cpu").folder
    change_weights(source)
    with damage.copies_at_each_change(first.parent, tmp_path, monkeypatch) as killed:
        second = moejax.load(source, "cpu").folder
    assert list(first.parent.iterdir()) == [second] != [first]
    for each in {tuple(sorted(p.name for p in k.glob("*/*"))): k for k in killed}.values():
        stores = [each / old.name for old in (first, second)]
        verdicts = [verify(store) for store in stores if (store / "manifest.json").exists()]
        assert verdicts and not any(verdict.damaged for verdict in verdicts)
    assert any(path.suffix == ".outdated" for each in killed for path in each.iterdir())


def test_other_weights_are_refused_and_damaged_ones_are_not_shared(source, checkpoint, tmp_path):
    before = tiny.snapshot(folder := moejax.convert(source, tmp_path / "store").folder)
    damage.flip(moejax.load(source, "cpu").folder / "experts/down.bin")
    assert not verify(moejax.load(checkpoint, "cpu").folder).damaged
    change_weights(source)
    with pytest.raises(InputError, match="other weights"):
        moejax.convert(source, folder)
    assert tiny.snapshot(folder) == before


@pytest.fixture(params=[1, 2])
def copy(request, store, tmp_path):
    return tiny.copy(RELEASED if request.param == 1 else store, tmp_path)


def test_settings_and_templates_may_be_edited(copy):
    tiny.edit_json(copy / "config.json", max_position_embeddings=7777, num_experts_per_tok=1)
    (copy / TEMPLATE).write_bytes(b"\xef\xbb\xbfMine\r\n")
    model = moejax.load(copy, "cpu")
    assert (model.architecture.context, model.architecture.experts.per_token) == (7777, 1)
    assert model.tokenizer.render(HELLO) == "Mine"
    assert (verify(copy).damaged, verify(copy).edited) == ({}, ["config.json", TEMPLATE])
    (copy / TEMPLATE).write_text("{% if messages %}")
    assert list(verify(copy).damaged) == [TEMPLATE]


def test_a_config_that_no_longer_fits_is_caught(copy):
    config = json.loads((copy / "config.json").read_text())
    sizes = "hidden_size", "intermediate_size", "num_hidden_layers", "num_local_experts"
    changes = [{key: config[key] * 2} for key in (*sizes, "vocab_size")]
    changes += [{key: not config[key]} for key in ("tie_word_embeddings", "attention_bias")]
    if verify(copy).version > 1:
        changes += [{"num_attention_heads": 8, "num_key_value_heads": 4}, {"model_type": "mixtral"}]
    for change in changes:
        (copy / "config.json").write_text(json.dumps(config | change))
        assert list(verify(copy).damaged) == ["config.json"], change
        with pytest.raises(InputError, match=r"do not match config\.json.*restore that file"):
            moejax.load(copy, "cpu")
