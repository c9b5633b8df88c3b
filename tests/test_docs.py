"""Runs the manual's examples on a tiny model. Those of the server are in test_serving.py."""

import inspect
import re
import shlex
from pathlib import Path

import jax
import numpy as np
import pytest
import reproduce
import tiny
import typer

import moejax
from moejax.cli import app
from moejax.models.families import FAMILIES
from moejax.resplit.codebooks import codebooks

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def blocks(page, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL))


def commands(page):
    lines = blocks(page, "sh").replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


@pytest.fixture
def workspace(store, tmp_path, monkeypatch):
    (tmp_path / "granite-split").symlink_to(store)
    for seed, name in enumerate(["calibration", "test", "sample", "other", "prose", "code"]):
        (tmp_path / f"{name}.txt").write_text(tiny.text(250 if seed < 2 else 110, seed))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def python(workspace, checkpoint):
    def python(page):
        source = blocks(page, "python").replace(GRANITE, str(checkpoint))
        exec(compile(source, page, "exec"), names := {"moejax": moejax, "jax": jax})
        return names

    return python


@pytest.fixture
def shell(workspace, checkpoint, run):
    def shell(page):
        ours = [words[1:] for words in commands(page) if words[0] == "moejax"]
        local = [[checkpoint if word == GRANITE else word for word in words] for words in ours]
        return [run(*words, stdin=b"Hello\n") for words in local]

    return shell


def test_every_page_with_python_has_a_test():
    tests = Path(__file__).read_text()
    untested = {page for page in PAGES if blocks(page, "python") and f'("{page}")' not in tests}
    assert untested == {"serving.md"}


def test_the_readme(python, shell, capsys):
    python("README.md")
    assert capsys.readouterr().out.strip() and all(shell("README.md"))


def test_the_python_api(python):
    names = python("python.md")
    assert names["refined"].shape == (32, 3, 2, 4)
    gradients = names["gradients"]["dense"]
    assert {"router", "qkv", "embedding"} <= {
        name for name in gradients if gradients[name][...].any()
    }


def test_tools(python, workspace, store, capsys):
    (folder := workspace / "granite-split").unlink()
    tiny.copy(store, workspace).rename(folder)
    (folder / "chat_template.jinja").write_text("{{ tools }}<tool_call>" + tiny.TEMPLATE)
    assert python("tools.md")["messages"][-1]["role"] == "assistant"
    assert re.search(r"\{'ocean': '\w+'\}\n$", capsys.readouterr().out)


def test_gates(python, capsys):
    python("gates.md")
    refined = re.findall(r"mean_refined=([\d.]+)", capsys.readouterr().out)
    assert [*map(float, refined)] == pytest.approx([3] * 4 + [1], abs=0.3)


@pytest.mark.exhaustive
def test_training(python, workspace, store, run):
    (folder := workspace / "granite-split").unlink()
    tiny.copy(store, workspace).rename(folder)
    assert python("training.md")["kernel"].shape == (tiny.CONFIG["hidden_size"], 1)
    assert run(*commands("training.md")[0][1:], "--max-tokens", 4).strip()


def test_sweeps(python, shell):
    Path("test.txt").write_text(tiny.text(520))
    assert len(python("sweeps.md")["table"].rows) == 4 and Path("sweep.json").exists()
    [table] = shell("sweeps.md")
    assert table.count("neurons") == 4 and Path("sweep.png").exists()


def test_getting_the_best_store(shell, workspace):
    (workspace / "granite-split").unlink()
    *_, table, reply = shell("commands.md")
    assert "neurons:2" in table and reply.strip()


def test_clusters(python, model):
    replies = python("clusters.md")["replies"]
    assert replies[1] == model.generate("Name three rivers.", max_tokens=16)


def test_gpus(python):
    logits = python("gpu.md")["logits"]
    assert logits.shape == (1, tiny.VOCABULARY) and np.isfinite(logits).all()


def test_balance(python, shell, capsys):
    assert "waterfill" in shell("balance.md")[-1] and Path("balance.png").exists()
    for name, hot in [("prose.npz", 0), ("code.npz", 9)]:
        np.savez(name, topk_ids=np.array([*range(16), *[hot] * 16]).reshape(-1, 1, 1))
    python("balance.md")
    vanilla, own = map(float, capsys.readouterr().out.split())
    assert vanilla < 0.3 and own > 0.9


def test_adding_a_family(python):
    python("models.md")
    config = tiny.CONFIG | {"num_experts": 7, "rms_norm_eps": 1e-5}
    assert FAMILIES.pop("my_moe").architecture(config) == FAMILIES["olmoe"].architecture(config)


def test_adding_a_format(python, model, original):
    python("formats.md")
    del codebooks()["2.5+2"]
    ids = tiny.tokens(32)
    mine, default = (
        np.square(each.logits(ids, "none") - original.logits(ids)).mean()
        for each in (moejax.load("granite-mine", threads=2), model)
    )
    assert mine < default


@pytest.mark.parametrize("page", sorted(PAGES))
def test_commands_parse(page, workspace):
    """Also those that need a GPU, a cluster, the hub or a large model."""
    (workspace / "my_gates.py").touch()
    program = typer.main.get_command(app)
    for words in commands(page):
        if words[0] == "moejax":
            program.commands[words[1]].make_context(words[1], words[2:])
        for place, word in enumerate(words):
            assert not word.startswith("experiments/") or (ROOT / word).exists()
            if word == "experiments/reproduce.py":
                reproduce.parse(words[place + 1 :])


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / (name or page)
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_reference_has_every_name_and_parameter():
    text = PAGES["reference.md"].read_text()
    for name in moejax.__all__:
        assert f"`{name}" in text
        if inspect.isfunction(function := getattr(moejax, name)):
            [documented] = re.findall(rf"`{name}\((.*?)\)`", text)
            parameters = inspect.signature(function).parameters.values()
            named = [p.name for p in parameters if p.kind != p.VAR_KEYWORD and p.name != "progress"]
            assert re.findall(r"(?:^|, )(\w+)", documented) == named
