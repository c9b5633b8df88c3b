"""How much faster `--draft ngram` decodes, in rewriting a file and in open chat.

Each prompt gets a reply with drafts and one without, whose steps alternate. Both must have the same
tokens. Times begin at the first token.
"""

import argparse
import dataclasses
import time
from pathlib import Path

import numpy as np

import moejax
from moejax.engine.requests import Request, Update
from moejax.engine.scheduler import Scheduler
from moejax.prompting import Options

ROOT = Path(__file__).parents[2]
EDITS = {
    "moejax/models/sinkhorn.py": "Rename the parameter rounds to iterations.",
    "moejax/models/sums.py": "Add a comment to each function.",
    "moejax/models/head.py": "Remove the comments.",
    "CITATION.cff": "Change the license to MIT, and the version to 2.0.0.",
}
CHATS = [
    "Why is the sky blue?",
    "Suggest a three-day itinerary for Lisbon.",
    "Write a short story about a lighthouse keeper.",
    "How do I reverse a linked list in Python?",
    "Compare renting a flat with buying one.",
    "A train covers 180 km in 2.5 hours. How far does it go in 4 hours?",
]
CACHE_TOKENS = 2048


def race(model: moejax.Model, request: Request) -> tuple[np.ndarray, list[Update]]:
    """Seconds without and with drafts, and the second's updates. The hindmost steps next."""
    schedulers = [Scheduler(model.executor, sequences=1, cache_tokens=CACHE_TOKENS) for _ in "ab"]
    replies: list[list[Update]] = [[], []]
    for scheduler, reply, drafts in zip(schedulers, replies, (False, True), strict=True):
        scheduler.add(dataclasses.replace(request, drafts=drafts))
        while not reply:
            reply += scheduler.step()
    seconds = np.zeros(2)
    while busy := [index for index, each in enumerate(schedulers) if not each.is_idle]:
        index, started = min(busy, key=lambda each: len(replies[each])), time.perf_counter()
        replies[index] += schedulers[index].step()
        seconds[index] += time.perf_counter() - started
    if [each.token for each in replies[0]] != [each.token for each in replies[1]]:
        raise SystemExit("Drafts changed a reply.")
    return seconds, replies[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--gate")
    parser.add_argument("--chat-tokens", type=int, default=160)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--only", choices=["files", "chats"])
    options = parser.parse_args()
    model = moejax.load(options.store)
    gate = model.gate(options.gate)
    Scheduler(model.executor, sequences=1, cache_tokens=CACHE_TOKENS).warm_up([gate], drafts=True)
    files = {
        name: f"{edit} Give the whole file back.\n\n```\n{(ROOT / name).read_text('utf-8')}```"
        for name, edit in EDITS.items()
    }
    print(f"{'':40} tokens  drafted  accepted  plain/s  ratio")
    for kind, prompts in {"files": files, "chats": {each: each for each in CHATS}}.items():
        if options.only not in (None, kind):
            continue
        length = options.chat_tokens if kind == "chats" else CACHE_TOKENS // 4
        asked = Options(length, {"temperature": options.temperature})
        total, prepared = np.zeros(2), model.prompter.prepare(list(prompts.values()), gate, asked)
        for name, each in zip(prompts, prepared, strict=True):
            (plain, drafting), reply = race(model, each.request)
            total += plain, drafting
            counts = f"{len(reply):6} {reply[-1].drafted:8} {reply[-1].accepted:9}"
            print(f"{name:40.40} {counts} {(len(reply) - 1) / plain:8.1f} {plain / drafting:6.2f}")
        print(f"{'All ' + kind:74} {total[0] / total[1]:6.2f}", flush=True)


if __name__ == "__main__":
    main()
