"""Whether replies under JSON schemas validate, and what grammars and penalties cost.

pydantic, which shares nothing with the grammars, validates. Rates are ratios from alternating runs
of the same prompts, over the tokens after each reply's first.
"""

import argparse
import dataclasses
import datetime
import itertools
import statistics
import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import pydantic

import moejax
from moejax.engine.requests import Request
from moejax.engine.sampling import Sampling
from moejax.engine.scheduler import Scheduler
from moejax.text.grammar import Grammar, Vocabulary

Few = pydantic.Field(min_length=1, max_length=3)
Line = Annotated[str, pydantic.Field(max_length=80)]


class Strict(pydantic.BaseModel, extra="forbid", strict=True):
    pass


class Place(Strict):
    name: Line
    country_code: str = pydantic.Field(pattern="^[A-Z]{2}$")
    latitude: float = pydantic.Field(ge=-90, le=90)
    is_coastal: bool


class Ingredient(Strict):
    name: str
    grams: int = pydantic.Field(ge=1, le=2000)


class Dish(Strict):
    title: str
    ingredients: Annotated[list[Ingredient], Few]


class Review(Strict):
    mood: Literal["good", "mixed", "bad"]
    summary: str
    stars: int | None


class Trip(Strict):
    start: datetime.date
    sights: Annotated[list[Line], Few]


class Walk(Strict):
    street: Line
    then: "Walk | None"


TASKS: dict[type[Strict], str] = {
    Place: "Describe {}.",
    Dish: "Give a short recipe from {}.",
    Review: "Review a weekend in {} in one sentence.",
    Trip: "Plan a day in {}.",
    Walk: "Give a walk along two streets of {}.",
}
CITIES = "Lisbon Kyoto Nairobi Lima Oslo Hanoi Cairo Quebec Perth Kraków"
PENALTIES: dict[str, Any] = {"presence_penalty": 0.5, "repetition_penalty": 1.1}


def run(scheduler: Scheduler, requests: Sequence[Request]) -> tuple[list[int], float]:
    """The first request's tokens and their rate. The others end with it."""
    for request in requests:
        scheduler.add(request)
    tokens: list[int] = []
    times: list[float] = []
    while requests[0] in scheduler.waiting | scheduler.running:
        tokens += [u.token or 0 for u in scheduler.step() if u.request is requests[0]]
        times += [time.perf_counter()] * (len(tokens) - len(times))
    for request in requests:
        scheduler.cancel(request)
    return tokens, (len(tokens) - 1) / (times[-1] - times[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--replies", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=10, help="of each comparison of rates")
    options = parser.parse_args()
    model = moejax.load(options.store)
    scheduler, gate = Scheduler(model.executor, sequences=4), model.gate()
    vocabulary = Vocabulary(model.tokenizer, model.architecture.vocabulary, model.stop_tokens)
    grammars = {shape: Grammar.json(vocabulary, shape.model_json_schema()) for shape in TASKS}
    cases = []
    for seed, (city, shape) in enumerate(itertools.product(CITIES.split(), TASKS)):
        prompt = model.encode(f"{TASKS[shape].format(city)} Answer in JSON.")
        request = Request(prompt, gate, 1024, Sampling(0.7, seed=seed), grammar=grammars[shape])
        cases.append((shape, request))

    valid = 0
    for shape, request in cases[: options.replies]:
        text = model.tokenizer.decode(run(scheduler, [request])[0])
        try:
            shape.model_validate_json(text)
            valid += 1
        except pydantic.ValidationError:
            print("Invalid:", text)
    print(f"{valid} of {min(options.replies, len(cases))} replies validate")

    endless = Grammar.json(
        vocabulary,
        {"type": "array", "items": Dish.model_json_schema()["$defs"]["Ingredient"], "minItems": 99},
    )
    ratios: dict[str, list[float]] = {}
    for number, (_, constrained) in enumerate(cases[:1] + cases[: options.rounds]):
        tokens, rate = run(scheduler, [constrained])
        free = Request(constrained.prompt, gate, len(tokens), constrained.sampling)
        penalized = dataclasses.replace(free, sampling=Sampling(0.7, **PENALTIES))
        mate = dataclasses.replace(free, max_tokens=1024, sampling=Sampling(0.7, seed=99))
        alone, with_penalties, beside_free, beside_constrained = (
            run(scheduler, each)[1]
            for each in (
                [free],
                [penalized],
                [free, mate],
                [free, dataclasses.replace(mate, grammar=endless)],
            )
        )
        for name, ratio in [
            ("under a schema, against none", rate / alone),
            ("with penalties, against none", with_penalties / alone),
            ("beside a schema, against beside none", beside_constrained / beside_free),
            ("tokens a second, alone", alone),
        ]:
            ratios.setdefault(name, []).extend([ratio] if number else [])  # The first compiles.
    for name, found in ratios.items() if options.rounds else ():
        print(f"{name:37} {statistics.median(found):.2f} ({min(found):.2f} to {max(found):.2f})")


if __name__ == "__main__":
    main()
