"""How often a store and llama.cpp's Q4_K_M pick the original's MMLU letter, and why they do not.

    python experiments/benchmarks/letter_agreement.py STORE mmlu.jsonl --work DIR --calibration TEXT

The questions are the first ones of the experiment `accuracy`, and all systems get the same token
ids. The original's and llama.cpp's logits are kept in the work folder, so another store of the same
model costs only its own time. The first run needs cmake, and `pip install --group experiments`.
"""

import argparse
import datetime
import functools
import itertools
import re
import sys
from collections.abc import Callable
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import jax
import numpy as np
import peers
from scipy.special import log_softmax

import moejax
from host_ffi import available_cores
from moejax.files import digest, replacing
from moejax.models.cache import Cache
from moejax.store.manifest import read_manifest
from moejax.text.corpus import read_corpus

sys.path.append(str(Path(__file__).parents[1]))
from rapidmoe.accuracy import Item, read_items

KIND, WINDOWS = "Q4_K_M", 8  # The importance matrix comes from this many windows of 512 tokens.
CLEAR = 1.0  # The least margin, in nats, between the original's best two letters that is clear.
DATE = datetime.date(2026, 12, 26)


def encode(model: moejax.Model, items: list[Item], lead: str) -> list[list[int]]:
    """The prompts of `accuracy.choose`. A chat template that gives today's date is given DATE."""
    tokenizer = model.tokenizer
    if tokenizer.template:
        today = r"""strftime_now\(["'](.*?)["']\)"""
        tokenizer.template = re.sub(today, lambda m: repr(DATE.strftime(m[1])), tokenizer.template)
    lead = lead if tokenizer.template else f"\n{lead}"
    cue, prompts = tokenizer.encode(lead, add_special_tokens=False), []
    for item in items:
        options = [f"{a}. {b}" for a, b in zip(ascii_uppercase, item["choices"], strict=False)]
        lines = [
            item["question"].strip(),
            *options,
            "Answer with the letter of the correct choice.",
        ]
        prompts.append([*model.encode("\n".join(lines)).tolist(), *cue])
    return prompts


def next_logits(model: moejax.Model, prompts: list[list[int]], gate: str = "all") -> np.ndarray:
    """What all the prompts begin with, which is mostly the system message, runs only once."""
    columns = zip(*(ids[:-1] for ids in prompts), strict=False)
    shared = len(list(itertools.takewhile(lambda column: len(set(column)) == 1, columns)))

    @functools.cache
    def start(capacity: int) -> Cache:
        cache = model.new_cache(1, capacity)
        return model.prefill(cache, [prompts[0][:shared]], gate)[1] if shared else cache

    logits = []
    for ids in prompts:
        cache = jax.tree.map(jax.numpy.copy, start(max(512, 1 << len(ids).bit_length())))
        logits.append(model.prefill(cache, [ids[shared:]], gate)[0][0])
    return np.stack(logits)


def kept(path: Path, measure: Callable[[], np.ndarray]) -> np.ndarray:
    if not path.exists():
        print(f"Making {path.name}", file=sys.stderr)
        logits = measure()
        with replacing(path) as file:
            np.save(file, logits)
    return np.load(path)


def margins(scores: np.ndarray) -> np.ndarray:
    return np.diff(np.sort(scores)[:, -2:])[:, 0]


def compare(
    expected: np.ndarray, actual: np.ndarray, letters: list[int], answers: list[int]
) -> dict[str, Any]:
    """Errors are in nats, less their mean over a question's letters, which changes no answer."""
    log_p, log_q = (log_softmax(each.astype(np.float64), axis=1) for each in (expected, actual))
    divergences = np.sum(np.exp(log_p) * (log_p - log_q), axis=1)
    theirs, ours = log_p[:, letters], log_q[:, letters]
    errors = ours - theirs - np.mean(ours - theirs, axis=1, keepdims=True)
    common, clear = errors.mean(axis=0), margins(theirs) >= CLEAR
    same = ours.argmax(axis=1) == theirs.argmax(axis=1)
    return {
        "correct": np.sum(ours.argmax(axis=1) == answers),
        "picks of each letter": np.bincount(ours.argmax(axis=1), minlength=len(letters)),
        "probability of any letter": f"{np.exp(ours).sum(axis=1).mean():.3f}",
        "quartiles of the margin": np.percentile(margins(ours), [25, 50, 75]).round(2),
        "same letter": f"{same.sum()} of {len(same)}",
        "same, where the margin is clear": f"{same[clear].sum()} of {clear.sum()}",
        "same, without the common error": np.sum((ours - common).argmax(1) == theirs.argmax(1)),
        "common error of each letter": common.round(2),
        "common error, RMS": f"{common.std():.2f}",
        "other error, RMS": f"{(errors - common).std():.2f}",
        "KL": f"{divergences.mean():.3f} ± {divergences.std() / np.sqrt(len(same)):.3f}",
    }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("store", type=Path)
    parser.add_argument("tasks", type=Path, help="MMLU questions, in JSON Lines")
    parser.add_argument("--work", type=Path, required=True, help="a folder for this model alone")
    parser.add_argument("--calibration", type=Path, help="text for llama.cpp, in the first run")
    parser.add_argument("--gates", nargs="+", default=["all"])
    parser.add_argument("--lead", default="Answer:", help="the words before the letter")
    parser.add_argument("--items", type=int, default=96)
    parser.add_argument("--threads", type=int, default=available_cores())
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    items, work = read_items(options.tasks, "mmlu"), options.work.resolve()
    items = [items[i] for i in np.random.default_rng(0).permutation(len(items))[: options.items]]
    counts = {len(item["choices"]) for item in items}
    if len(counts) != 1 or min(counts) < 2:
        raise moejax.InputError("give questions that all have the same number of choices, over 1")
    model = moejax.load(options.store, threads=options.threads)
    original = moejax.load(read_manifest(model.folder).origin.source)
    letters = [model.tokenize(f"Answer: {letter}")[-1] for letter in ascii_uppercase[: min(counts)]]
    prompts = encode(model, items, options.lead)
    key = digest(original.identity, prompts)

    def peer() -> np.ndarray:
        text = work / "calibration.txt"
        if not text.exists():
            if not options.calibration:
                raise moejax.InputError(f"the first run in {work} needs --calibration")
            text.write_text(read_corpus(options.calibration), encoding="utf-8")
        llama = peers.LlamaCpp(work, options.threads, ["quantize", "imatrix"])
        return llama.next_logits(llama.quantize(original.folder, KIND, text, WINDOWS), prompts)

    work.mkdir(parents=True, exist_ok=True)
    theirs = kept(work / f"{KIND}-{WINDOWS}-{key}.npy", peer)
    expected = kept(work / f"original-{key}.npy", lambda: next_logits(original, prompts))
    systems = {"original": expected, KIND: theirs}
    systems |= {gate: next_logits(model, prompts, gate) for gate in options.gates}
    answers = [item["answer"] for item in items]
    columns = [compare(expected, logits, letters, answers) for logits in systems.values()]
    print(" " * 32, *(f"{name:>26}" for name in systems))
    for row in columns[0]:
        print(f"{row:32}", *(f"{column[row]!s:>26}" for column in columns))


if __name__ == "__main__":
    try:
        main()
    except moejax.InputError as error:
        sys.exit(str(error))
