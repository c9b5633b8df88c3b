"""Tables 5 and 6: task accuracy of the original model, and of the store under some gates.

Items are taken in a seeded, shuffled order and saved one by one, so whatever has run is a fair
sample. Both tasks are zero-shot, through the chat template: without it, Granite answers MMLU at
chance. MMLU goes by the likeliest letter after "Answer:", GSM8K by a greedy reply's last number.
"""

import json
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import numpy as np
import scipy
from harness.figures import Results, label, panels
from harness.inputs import MissingInputError
from harness.run import Run, say
from harness.saved import key_of

from moejax import InputError, Model
from moejax.files import read_text

Item = dict[str, Any]
Answers = Iterator[tuple[int, dict[str, Any]]]  # An item's index, and the model's answer.
ROUND = 32  # Items that each system answers in its turn.


def choose(model: Model, gate: Any, items: list[Item], _: int) -> Answers:
    lead = "Answer:" if model.tokenizer.template else "\nAnswer:"
    cue = model.tokenizer.encode(lead, add_special_tokens=False)
    for index, item in enumerate(items):
        letters = ascii_uppercase[: len(item["choices"])]
        options = [f"{a}. {choice}" for a, choice in zip(letters, item["choices"], strict=True)]
        request = "Answer with the letter of the correct choice."
        ids = [*model.encode("\n".join([item["question"].strip(), *options, request])), *cue]
        cache = model.new_cache(1, max(512, 1 << len(ids).bit_length()))
        logits = model.prefill(cache, [ids], gate)[0][0]
        scores = logits[[model.tokenize(f"Answer: {letter}")[-1] for letter in letters]]
        yield index, {"answer": int(scores.argmax()), "tokens": len(ids)}


def solve(model: Model, gate: Any, items: list[Item], max_tokens: int) -> Answers:
    prompts = [item["question"] for item in items]
    for index, reply in model.complete(prompts, gate=gate, max_tokens=max_tokens):
        yield index, {"answer": last_number(reply.text), "cut_short": not reply.stopped}


def last_number(text: str) -> float | None:
    numbers = re.findall(r"(?:(?<![\w)])-)?\d[\d,]{0,20}(?:\.\d+)?", text)
    return float(numbers[-1].replace(",", "")) if numbers else None


def read_items(path: Path, task: str) -> list[Item]:
    """Each has its `question`, any `choices`, and its `answer` as a number."""
    items = []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not line.strip():
            continue
        try:
            row = {key.lower(): value for key, value in json.loads(line).items()}
            item, answer = {"question": row["question"] + ""}, str(row["answer"]).strip().upper()
            if task == "mmlu":
                item["choices"] = row["choices"] + []
                labels = [*map(str, range(count := len(row["choices"]))), *ascii_uppercase[:count]]
                item["answer"] = labels.index(answer) % count if count <= 26 else None
            else:
                item["answer"] = last_number(answer)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            item = {"answer": None}
        if item["answer"] is None:
            needs = "up to 26 choices, and one's index or letter" if task == "mmlu" else "a number"
            raise InputError(f"{path}, line {number}, needs a question, and {needs} as its answer")
        items.append(item)
    if not items:
        raise InputError(f"{path} has no rows")
    return items


def answer_all(
    run: Run, items: list[Item], answer: Callable[..., Answers], limits: dict[str, int]
) -> dict[str, list[Any]]:
    """Each system's answers, as far as they go without a gap."""
    keys, systems, max_tokens = {}, {}, run.settings.max_tokens
    for name, limit in limits.items():
        model = run.inputs.original if name == "original" else run.inputs.model
        gate = model.gate({"original": "all", "default": None}.get(name, name))
        systems[name], method = (model, gate), key_of(answer, model, gate, max_tokens)
        keys[name] = [key_of(method, item) for item in items[:limit]]
    end = time.monotonic() + 60 * run.settings.minutes
    for start in range(0, len(items), ROUND):
        for name, (model, gate) in systems.items():
            places = range(len(keys[name]))[start : start + ROUND]
            missing = [place for place in places if run.saved.get(keys[name][place]) is None]
            if missing and time.monotonic() < end:
                say(f"{name}: items {missing[0] + 1} to {missing[-1] + 1}")
                for index, found in answer(model, gate, [items[i] for i in missing], max_tokens):
                    run.saved.put(keys[name][missing[index]], found)
                    if time.monotonic() > end:
                        break
    answers = {name: [*map(run.saved.get, each), None] for name, each in keys.items()}
    return {name: each[: each.index(None)] for name, each in answers.items() if each[0]}


def score(items: list[Item], answers: dict[str, list[Any]]) -> Results:
    """Each system is also paired with every earlier one, on the items that both have answered."""
    given = {name: [each["answer"] for each in found] for name, found in answers.items()}
    right = {
        name: [answer == item["answer"] for answer, item in zip(found, items, strict=False)]
        for name, found in given.items()
    }
    scores: Results = {}
    for name, ours in right.items():
        interval = scipy.stats.binomtest(sum(ours), len(ours)).proportion_ci(method="wilson")
        paired = {}
        for other in scores:
            changes = [int(a) - int(b) for a, b in zip(ours, right[other], strict=False)]
            same = sum(a == b for a, b in zip(given[name], given[other], strict=False))
            counts = {"gained": changes.count(1), "lost": changes.count(-1), "same_answer": same}
            paired[other] = {"items": len(changes)} | counts
        scores[name] = {
            "items": len(ours),
            "accuracy": np.mean(ours),
            "interval_95": list(interval),
            "cut_short": sum(each.get("cut_short", False) for each in answers[name]),
            "against": paired,
        }
    return scores


def measure(run: Run) -> Results:
    settings, tasks = run.settings, {}
    for task, answer in {"mmlu": choose, "gsm8k": solve}.items():
        if source := getattr(run.inputs.options, task):
            items = read_items(run.inputs.file(source), task)
            items = [items[i] for i in np.random.default_rng(run.seed).permutation(len(items))]
            limits = dict.fromkeys(settings.systems, getattr(settings, f"{task}_items"))
            if "original" in limits:
                limits["original"] = getattr(settings, f"{task}_original_items")
            tasks[task] = score(items, answer_all(run, items, answer, limits))
    if not tasks:
        raise MissingInputError("it needs --mmlu or --gsm8k")
    only_original = settings.systems == ["original"]
    return {"tasks": tasks, "backend": only_original and run.inputs.original.describe()}


def draw(figure: Any, results: Results) -> None:
    tasks = results["tasks"]
    for axes, (task, scores) in zip(panels(figure, len(tasks)), tasks.items(), strict=True):
        for name, each in scores.items():
            mean, (low, high) = 100 * each["accuracy"], np.multiply(100, each["interval_95"])
            errors = np.maximum([[mean - low], [high - mean]], 0)
            axes.errorbar([f"{name}\nn = {each['items']}"], [mean], errors, fmt="o", capsize=4)
        axes.margins(x=0.25)
        label(axes, task.upper(), "", "accuracy (%), with 95% interval", ylim=(0, None))
