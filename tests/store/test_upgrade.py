"""Commands that are run again, onto what the release's wrote."""

import json
import shutil
import warnings
from pathlib import Path

import pytest
import tiny

import moejax
from moejax import InputError
from moejax.resplit.recipe import load_recipe
from moejax.store.checkpoint import Checkpoint
from moejax.store.released import gains
from moejax.store.verification import verify

FIXTURES = Path(__file__).parents[1] / "released/f390609"
BITS = "base=2\nresidual=2\ndown_low=2\ndown_high=4\ndense=6\nvocabulary=6\n"


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEJAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(FIXTURES / "checkpoint", tmp_path / "checkpoint")


def released(source, folder, fixture="plain", **recipe):
    """One of the release's stores, as if it had been converted from this folder."""
    manifest = json.loads(
        (shutil.copytree(FIXTURES / fixture, folder) / "manifest.json").read_text()
    )
    manifest["origin"] |= {"source": str(source), "fingerprint": Checkpoint(source).fingerprint}
    manifest["origin"]["recipe"] |= recipe
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def unfinished(source, folder):
    origin = json.loads((released(source, folder) / "manifest.json").read_text())["origin"]
    (folder / "manifest.json").unlink()
    (folder / "work").mkdir()
    (folder / "work/stream-0").write_bytes(b"old")
    journal = {"version": 2, "origin": origin, "steps_done": 1, "rows_done": 0}
    (folder / "unfinished.json").write_text(json.dumps(journal))
    return folder


def named(recipe):
    if "=" not in recipe:
        return recipe
    Path("mine.toml").write_text(recipe)
    return "mine.toml"


@pytest.mark.parametrize(
    ("recipe", "fixture", "changes", "gain"),
    [
        ("default", "plain", {}, "the gate `neurons` and checksums"),
        ("Quality", "plain", {"dense": 8, "vocabulary": 8}, "the gate `neurons` and checksums"),
        (BITS, "plain", {}, "the gate `neurons` and checksums"),
        ("by-expert", "plain", {}, "checksums"),
        *((name, name, {}, "checksums") for name in ("paper", "separate", "unsplit")),
    ],
)
def test_the_same_command_leaves_its_store_alone(source, tmp_path, recipe, fixture, changes, gain):
    before = tiny.snapshot(folder := released(source, tmp_path / "store", fixture, **changes))
    with pytest.warns(UserWarning, match=f"a new folder would gain {gain}$"):
        assert moejax.convert(source, folder, named(recipe)).manifest.version == 1
    assert tiny.snapshot(folder) == before


def test_a_large_vocabulary_gains_the_split_head(source):
    tiny.edit_json(source / "config.json", vocab_size=2**17)
    architecture = moejax.synthesize(source, "random").architecture
    found = {name: gains(architecture, load_recipe(name)) for name in ("default", "unsplit")}
    assert found == {
        "default": "the gate `neurons`, the split head and checksums",
        "unsplit": "the split head and checksums",
    }


@pytest.mark.parametrize("make", [released, unfinished])
@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "quality"},
        {"recipe": BITS.replace("down_high=4", "down_high=5")},  # Today's default.
        {"recipe": BITS + "by_neuron=true"},
        {"recipe": BITS + "split_head=true"},
        {"recipe": "default", "calibration": "auto"},
    ],
)
def test_other_settings_are_refused(source, tmp_path, make, options):
    before = tiny.snapshot(folder := make(source, tmp_path / "store"))
    with pytest.raises(InputError, match=r"other (weights or )?settings"):
        moejax.convert(source, folder, **options | {"recipe": named(options["recipe"])})
    assert tiny.snapshot(folder) == before


def test_a_new_store_of_the_old_default_is_not_the_default(source):
    moejax.convert(source, "store", "by-expert")
    with pytest.raises(InputError, match="other weights or settings"):
        moejax.convert(source, "store")


def test_an_unfinished_conversion_starts_again(source, tmp_path):
    folder = moejax.convert(source, unfinished(source, tmp_path / "store")).folder
    fresh = moejax.convert(source, "fresh").folder
    assert {path.name for path in folder.iterdir()} == {path.name for path in fresh.iterdir()}
    ours, theirs = (sorted(tiny.snapshot(each / "experts").values()) for each in (folder, fresh))
    assert ours == theirs and not verify(folder).damaged


def test_the_cached_store_stays_in_use_until_it_is_deleted(source, tmp_path):
    stores = tmp_path / "cache/stores"
    released(source, stores / "checkpoint-0/0", dense=8)
    folder = released(source, stores / "checkpoint-1/0")
    with pytest.warns(UserWarning, match=f"neurons.* delete {folder.parent} and load"):
        assert moejax.load(source, "cpu").folder == folder
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert moejax.load(source, "cpu").folder == folder
    shutil.rmtree(folder.parent)
    assert verify(moejax.load(source, "cpu").folder).version == 2
    assert (stores / "checkpoint-0/0/manifest.json").exists()


@pytest.mark.filterwarnings("ignore:.*version 1")
def test_only_new_weights_replace_the_cached_store(source, tmp_path):
    folder = released(source, tmp_path / "cache/stores/checkpoint-1/0")
    moejax.load(source, "cpu")
    tiny.edit_json(folder / "tokenizer_config.json", chat_template="Mine")
    for temperature in (0.5, 0.7):
        tiny.edit_json(source / "generation_config.json", temperature=temperature)
        assert moejax.load(source, "cpu").folder == folder
        assert str(temperature) in (folder / "generation_config.json").read_text()
    assert (verify(folder).damaged, verify(folder).edited) == ({}, ["tokenizer_config.json"])
    tiny.edit_tensors(source, lambda tensors: tensors["model.norm.weight"].fill(2))
    assert verify(moejax.load(source, "cpu").folder).version == 2
    assert not folder.exists()
