"""Every experiment in its quick mode, and the harness that they share."""

import dataclasses
import json

import numpy as np
import pytest
import reproduce
import tiny
from harness.inputs import Inputs
from harness.saved import Saved, key_of
from rapidmoe import accuracy
from vexpert import throughput

import moejax
from moejax import Impact, Spatial, Threshold


def json_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experiments")
    for seed, name in enumerate(["test", "sample"]):
        (folder / f"{name}.txt").write_text(tiny.text(120, seed))
    (folder / "prompts.txt").write_text("Why?\nHow so?\nWhen?\n")
    questions = [f"{n} + 1?" for n in range(5)]
    choices = [{"question": q, "choices": ["1", "2"], "answer": 1} for q in questions]
    json_lines(folder / "mmlu.jsonl", choices)
    json_lines(folder / "gsm8k.jsonl", [{"question": q, "answer": "#### 2"} for q in questions])
    random = np.random.default_rng(0)
    for name in ("first", "second"):
        heat = random.normal(size=(4, 16)) * [[0.1], [0.5], [1], [2]]
        ids = np.argsort(-heat - random.gumbel(size=(256, 4, 16)))[..., :2]
        np.savez(folder / f"{name}.npz", topk_ids=ids, experts=16)
    return folder


@pytest.fixture(scope="module")
def calibrated(store, folder):
    model = moejax.load(tiny.copy(store, folder), "cpu", threads=2)
    moejax.calibrate(model, tiny.text(120, seed=2), reference=model, windows=1)
    return model


@pytest.fixture
def experiment(folder, monkeypatch):
    """Runs the command, and returns the results that it wrote."""
    monkeypatch.chdir(folder)

    def experiment(name, *arguments):
        reproduce.main([name, "--quick", *map(str, arguments)])
        record = json.loads((folder / "results" / f"{name}.json").read_text())
        assert record["versions"]["jax"] and record["hardware"]["threads"]
        assert record["backend"]["backend"] in ("cpu", "replay", "plan")
        assert (folder / "results" / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        return record["results"]

    return experiment


@pytest.fixture
def replayed(experiment):
    return lambda name, *more: experiment(name, "--traces", "first.npz", "second.npz", *more)


@pytest.fixture
def scored(experiment, calibrated, original, checkpoint, monkeypatch):
    """With models that are loaded once, so that experiments share their programs."""
    loaded, load = {calibrated.folder: calibrated, checkpoint: original}, moejax.load
    loaded = {str(path): model for path, model in loaded.items()}

    def cached(name, *arguments, **options):
        return load(name, *arguments, **options) if "mesh" in options else loaded[name]

    monkeypatch.setattr(moejax, "load", cached, raising=False)
    inputs = ["--text", "test.txt", "--calibration", "sample.txt", "--prompts", "prompts.txt"]
    return lambda name, *more: experiment(name, "--model", calibrated.folder, *inputs, *more)


def test_every_experiment_has_a_test():
    assert all(f"test_{name}" in globals() for name in reproduce.EXPERIMENTS)


def test_harm(scored):
    found = scored("harm")
    skipped, unrefined = ([each["kl"][0] for each in row] for row in found["by_rank"].values())
    assert skipped[0] > skipped[-1] > 0 and skipped[0] > unrefined[0] > 0
    assert found["by_phase"]["skipped in prefill"][0]["mean_refined"] == 4
    assert found["by_phase"]["skipped in decode"][0]["mean_refined"] == 2


def test_gates(scored):
    gates = scored("gates")["gates"]
    assert gates["skip:2"]["kl"] > gates["top:2"]["kl"] > gates["top:4"]["kl"]
    assert gates["neurons:2"]["kl"] < gates["top:2"]["kl"]
    change = gates["skip:2"]["kl"][0] - gates["top:2"]["kl"][0]
    assert gates["skip:2"]["change"][0] == pytest.approx(change, abs=1e-5)


def test_modulators(scored):
    gates = scored("modulators")["gates"]
    assert [each["mean_refined"] for each in gates.values()] == pytest.approx([2] * 7, abs=0.6)
    assert len({each["kl"][0] for each in gates.values()}) > 4


def test_maps(scored):
    for each in scored("maps")["gates"].values():
        assert np.shape(each["longest_reply"]) == (4, 3) and 1 < each["prefill"][0] < 3.5


def test_calibration(scored):
    own, other = scored("calibration")["calibrations"].values()
    assert own["beta_variation"] == own["umia"]["change"][0] == 0 < other["beta_variation"]
    assert np.mean(other["beta"]) == pytest.approx(1)


@pytest.mark.exhaustive
def test_batch(scored):
    rules = scored("batch", "--set", "quality_batches=[1, 2]")["quality"]["rules"]
    assert (
        rules["each token"][1]["change"] == [0, 0] != rules["averaged (the paper's)"][1]["change"]
    )


def test_latency(scored):
    for phase in scored("latency")["phases"].values():
        assert np.shape(phase["layer_s"]) == (5, 2) and min(phase["experts_share_of_step"]) > 0


def test_offloading(scored, calibrated):
    found = scored("offloading")
    uncached, apex, cached, split, *_ = (each["host_bytes"] for each in found["systems"].values())
    assert uncached == 2 * split == 3 * 4 * found["bytes"]["whole"] and apex < cached < uncached
    assert found["bytes"]["refinement"] == calibrated.params.pool.refinement_bytes


def test_memory(scored, calibrated):
    found = scored("memory")
    on_disk = sum(path.stat().st_size for path in (calibrated.folder / "experts").iterdir())
    assert found["memory"]["this model"]["store_bytes"] == on_disk
    missed = [each["experts_a_layer"]["base"] for each in found["sweep"]["RESplit"]]
    assert missed == sorted(missed, reverse=True) and missed[0] > 3 and missed[-1] == 0


def test_workstation(experiment):
    [found] = experiment("workstation")["models"].values()
    quarter, whole = (each["rates"][0]["decode_tokens_per_s"] for each in found["sweep"])
    assert quarter < whole > found["baseline"]["rates"][0]["decode_tokens_per_s"]
    assert found["layer_s_by_refined"] == sorted(found["layer_s_by_refined"])


@pytest.mark.exhaustive
def test_accuracy(scored, calibrated, monkeypatch):
    tasks = "--mmlu", "mmlu.jsonl", "--gsm8k", "gsm8k.jsonl"
    mmlu, gsm8k = scored("accuracy", *tasks)["tasks"].values()
    assert [each["items"] for each in (*mmlu.values(), *gsm8k.values())] == [2, 3, 3, 1, 2, 2]
    prefill, calls = calibrated.prefill, []
    monkeypatch.setattr(calibrated, "prefill", lambda *a: calls.append(a) or prefill(*a))
    more = scored("accuracy", *tasks, "--set", "mmlu_items=4")["tasks"]["mmlu"]
    assert more["all"]["items"] == 4 and len(calls) == 2  # One new item for each gate.


def test_accuracy_is_scored_in_pairs():
    given = {"first": [1, 0, 1], "second": [1, 1, 0, 0]}
    answers = {name: [{"answer": a} for a in each] for name, each in given.items()}
    second = accuracy.score([{"answer": 1}] * 4, answers)["second"]
    assert second["interval_95"] == pytest.approx([0.15, 0.85], abs=0.001)
    assert second["against"]["first"] == {"items": 3, "gained": 1, "lost": 1, "same_answer": 1}


@pytest.mark.parametrize(
    ("text", "number"),
    [("So $1,200.50.", 1200.5), ("9-3", 3), ("It is -4, then.", -4), ("None.", None)],
)
def test_the_last_number_is_the_answer(text, number):
    assert accuracy.last_number(text) == number


def test_items_read_the_same_as_people_save_them(tmp_path):
    row = '\ufeff{"Question": "?", "CHOICES": ["x", "y"], "answer": " b"}\r\n\r\n'
    (tmp_path / "rows").write_bytes(row.encode())
    [item] = accuracy.read_items(tmp_path / "rows", "mmlu")
    assert item == {"question": "?", "choices": ["x", "y"], "answer": 1}
    with pytest.raises(moejax.InputError, match="line 1, needs a question, and a number"):
        accuracy.read_items(tmp_path / "rows", "gsm8k")


def test_drift(replayed):
    drawn, _ = replayed("drift")["tables"]
    direct = moejax.replay(["first.npz", "second.npz"], "waterfill", devices=4, steps=6, tokens=64)
    assert drawn["policies"]["waterfill"]["balance"] == [direct.balance, 0]
    assert direct.balance > drawn["policies"]["vanilla"]["balance"][0]


def test_a_model_can_stand_in_for_traces(scored):
    drawn, _ = scored("drift", "--set", "policies=['vanilla']")["tables"]
    assert len(drawn["policies"]["vanilla"]["balance_by_step"]) == 6


def test_gain(replayed):
    fitted, profile, _ = replayed("gain")["scores"].values()
    assert fitted["alpha"] < 0 and fitted["rms_error"] < profile["rms_error"]


def test_allocator(replayed):
    [case] = replayed("allocator")["cases"]
    slots = {name: row["mean_slots"][0] for name, row in case["policies"].items()}
    assert 0 < slots["allocator, calibrated"] < slots["one slot everywhere"] == 10 / 12
    assert sum(each["layers"] for each in case["last_step"]) == 4


def test_robustness(replayed):
    [case] = replayed("robustness", "--set", "error=0.9")["cases"]
    assert case["throughput_change"]["-90%"]["bandwidth"][0] < 0  # It then fills no slot.


def test_sweeps(replayed):
    sweeps = replayed("sweeps")["sweeps"]
    often, seldom = (each["bytes_per_step"] for each in sweeps["period"]["policies"]["eplb"])
    small, whole = (each["balance"] for each in sweeps["pool"]["policies"]["vexpert"])
    assert often > seldom and whole > small


def test_throughput(replayed):
    [table] = replayed("throughput")["tables"]
    ours = table["policies"]["vexpert"]
    assert 0 < ours["speedup"][0] < ours["speedup_without_other_work"][0]
    assert table["policies"]["B1-5"]["speedup"][0] < 0  # It stalls.


def test_other_work_makes_the_papers_balances_give_its_gain():
    cost = moejax.CostModel.load()
    paper = {"layers": 1, "experts": 4, "devices": 4, "slots": 0}
    paper |= {"balance": {"vanilla": 0.5, "vexpert": 1}, "speedup": {"256": {"vexpert": 25}}}
    balanced = 8192 * (21504 / 22.6e9 + 8.8e-8)
    assert throughput.other_seconds(cost, paper) == pytest.approx(3 * balanced)


def test_together(replayed):
    [fp8], [base] = replayed("together")["curves"]["waterfill"].values()
    assert (fp8["slots"], base["slots"]) == (0, 1) and base["balance"] > fp8["balance"]


@pytest.mark.exhaustive
def test_processes(scored):
    [found] = scored("processes")["policies"].values()
    assert found["equals_replay"] and found["engine"]["devices"] == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gates", "gates cannot run: it needs --model"),
        ("vexpert", "nothing can run: allocator (it needs --traces)"),
        ("drift --set step=3", "no setting 'step'; choose from cluster"),
        ("drift --set steps=0", "steps must be above 0"),
        ("drift --set steps=1.5", "--set steps: Input should be a valid integer"),
        ("drift --set policies=[]", "policies needs at least one value"),
        ("accuracy --mmlu hub:cais/mmlu", "as in hub:openai/gsm8k:main:test"),
        ("drift --redraw -o elsewhere", "cannot read elsewhere/drift.json"),
    ],
)
def test_mistakes_are_named(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        reproduce.main(arguments.split())
    assert message in capsys.readouterr().err


def test_a_data_set_reads_as_its_text(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (source := tmp_path / "source").mkdir()
    json_lines(source / "test.jsonl", [{"text": text} for text in ("Één", "two", "three")])
    arguments = ["gates", "--text", f"hub:{source}::test[:2]", "-o", str(tmp_path)]
    assert Inputs(reproduce.parse(arguments)).text() == "Één\n\ntwo"


def test_a_measurement_is_kept_until_something_that_it_depends_on_changes(tmp_path):
    def modulator(factor):
        return lambda candidates: factor

    @dataclasses.dataclass
    class Policy:
        period: int

    def different():
        gates = [Threshold(), Threshold(level=0.2), Impact(), Threshold(Spatial(0.5))]
        gates += [Impact(gains=np.full(2000, 1.0) + (np.arange(2000) == n)) for n in (900, 901)]
        gates += [Threshold(modulator(1)), Threshold(modulator(2)), Threshold(lambda c: c.phase)]
        return [key_of(each) for each in (*gates, Policy(1), Policy(2), "1", 1, 1.0)]

    assert different() == different() and len(set(different())) == 14

    def draw(size):
        return np.random.default_rng().random(size)

    first = Saved(tmp_path, fresh=False).once(draw, 2)
    assert Saved(tmp_path, fresh=False).once(draw, 2) == first
    assert (fresh := Saved(tmp_path, fresh=True)).once(draw, 2) == fresh.once(draw, 2) != first
