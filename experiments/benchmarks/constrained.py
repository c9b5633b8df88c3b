"""Whether replies under JSON schemas validate, and what grammars and penalties cost.

pydantic, which shares nothing with the grammars, validates. Rates are those of decoding, as ratios
to an unconstrained reply to the same prompt, whose steps alternate with theirs.
"""

import argparse
import dataclasses
import datetime
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

import moejax
from moejax.engine.context import Context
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
    streets: tuple[Line, Line]
    destination: Place | None


TASKS: dict[type[Strict], str] = {
    Place: "Describe {}.",
    Dish: "Give a short recipe from {}.",
    Review: "Review a weekend in {} in one sentence.",
    Trip: "Plan a day in {}.",
    Walk: "Give a walk along two streets of {}.",
}
CITIES = "Lisbon Kyoto Nairobi Lima Oslo Hanoi Cairo Quebec Perth Kraków"
PENALTIES: dict[str, Any] = {"presence_penalty": 0.5, "repetition_penalty": 1.1}


def race(model: moejax.Model, groups: Sequence[Sequence[Request]]) -> list[float]:
    """The rate of each group's first request, until one of those ends. The hindmost steps next."""
    schedulers = [Scheduler(model.executor, sequences=2) for _ in groups]
    for scheduler, group in zip(schedulers, groups, strict=True):
        for request in group:
            scheduler.add(request)
        while not any(update.request is group[-1] for update in scheduler.step()):
            pass
    tokens, seconds = np.zeros((2, len(groups)))
    while groups[index := int(tokens.argmin())][0] in schedulers[index].running:
        started, updates = time.perf_counter(), schedulers[index].step()
        seconds[index] += time.perf_counter() - started
        tokens[index] += sum(update.request is groups[index][0] for update in updates)
    return (tokens / seconds).tolist()


def cases(model: moejax.Model) -> Iterator[tuple[type[Strict], Request]]:
    vocabulary = Vocabulary(model.tokenizer, model.architecture.vocabulary, model.stop_tokens)
    grammars = {shape: Grammar.json(vocabulary, shape.model_json_schema()) for shape in TASKS}
    for seed, (city, shape) in enumerate(itertools.product(CITIES.split(), TASKS)):
        prompt = model.encode(f"{TASKS[shape].format(city)} Answer in JSON.")
        sampling = Sampling(0.7, seed=seed)
        yield shape, Request(prompt, model.gate(), 1024, sampling, grammar=grammars[shape])


def validate(model: moejax.Model) -> None:
    shapes, requests = zip(*cases(model), strict=True)
    replies: list[list[Any]] = [[] for _ in requests]
    for index, update in Context.sized_for(model.executor, requests).run(requests):
        replies[index].append(update.token)
    valid = 0
    for shape, reply in zip(shapes, replies, strict=True):
        try:
            shape.model_validate_json(model.tokenizer.decode(reply))
            valid += 1
        except pydantic.ValidationError:
            print(f"Invalid: {shape.__name__}, with {len(reply)} tokens")
    print(f"{valid} of {len(replies)} replies validate, with {sum(map(len, replies))} tokens")


def compare_rates(model: moejax.Model, rounds: int) -> None:
    found, requests = [], [request for _, request in cases(model)]
    for constrained in requests[:1] + requests[:rounds]:  # The first round compiles.
        free = Request(constrained.prompt, constrained.gate, 64, constrained.sampling)
        penalized = dataclasses.replace(free, sampling=Sampling(0.7, **PENALTIES))
        mate = dataclasses.replace(constrained, grammar=None, stops=())
        groups = [free], [constrained], [penalized], [free, mate], [free, constrained]
        alone, *rates, beside, beside_constrained = race(model, groups)
        found.append([alone, *np.divide(rates, alone), beside_constrained / beside])
    names = "tokens a second", "under a schema", "with penalties", "beside a reply under a schema"
    for name, each in zip(names, np.transpose(found[1:]), strict=True):
        print(f"{name:30} {np.median(each):.2f} ({each.min():.2f} to {each.max():.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--only", choices=["validity", "rates"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    model = moejax.load(options.store)
    if options.only != "rates":
        validate(model)
    if options.only != "validity":
        compare_rates(model, options.rounds)


if __name__ == "__main__":
    main()
