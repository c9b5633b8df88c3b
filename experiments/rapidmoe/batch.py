"""Table 6 and Figures 10 and 11: quality and decode rate by batch size, and prefill by length.

The paper's gate averages the router's weights over a batch. Here the windows' second halves are
decoded together, teacher-forced, under that rule and under the one that decides for each token.
"""

import functools
from typing import Any

import jax
import numpy as np
from harness.figures import Results, label, line, log_axis, panels
from harness.run import Run
from jaxtyping import Array, Int

from moejax import Averaged, Gate, InputError, Model
from moejax.evaluation.quality import compare, reference_states, standard_error
from moejax.evaluation.speed import seconds
from rapidmoe.measures import KL, budget, in_turns, rates


def decode_together(
    model: Model, original: Model, gate: Gate, windows: Int[np.ndarray, "W size"], batch: int
) -> Results:
    @functools.partial(jax.jit, donate_argnames="cache")
    def decode(params: Any, gate: Gate, cache: Any, tokens: Array) -> Any:
        def body(cache: Any, ids: Array) -> Any:
            logits, cache, routing = model.step(params, cache, ids, gate)
            return cache, (logits, routing.refined.sum(axis=-1).mean())

        return jax.lax.scan(body, cache, tokens)

    half, divergences, refined = windows.shape[1] // 2, [], []
    for group in np.split(windows, len(windows) // batch):
        _, cache = model.prefill(model.new_cache(batch, windows.shape[1]), group[:, :half], gate)
        _, (logits, counts) = decode(model.params, gate, cache, group[:, half:].T)
        refined.append(counts.mean())
        for ids, actual in zip(group, logits.swapaxes(0, 1), strict=True):
            expected = original.executor.logits(reference_states(original, ids)[half:])
            divergences.append(compare(expected, actual, ids[half:])[0])
    return {"divergences": np.array(divergences), "mean_refined": np.mean(refined)}


def decode_rates(model: Model, cases: list[tuple[Gate, int]], tokens: int, rounds: int) -> Any:
    """Of all sequences together, each from a prompt of one random token."""

    def rate(gate: Gate, batch: int) -> float:
        prompts = np.random.default_rng(0).integers(model.architecture.vocabulary, size=(batch, 1))
        options = {"gate": gate, "max_tokens": tokens, "ignore_stop": True}
        return batch * tokens / seconds(lambda: model.generate(prompts.tolist(), **options))

    return in_turns([functools.partial(rate, *case) for case in cases], rounds)


def measure(run: Run) -> Results:
    model, settings, count = run.inputs.model, run.settings, budget(run)
    windows = model.windows(run.inputs.text(), settings.windows, settings.size)
    if any(len(windows) % batch for batch in settings.quality_batches):
        raise InputError(f"each of quality_batches must divide the {len(windows)} windows")
    umia, quality = model.gate(f"umia:{count:g}"), {}
    for rule, gate in {"each token": umia, "averaged (the paper's)": Averaged(umia)}.items():
        found = [
            run.saved.once(decode_together, model, run.inputs.original, gate, windows, batch)
            for batch in settings.quality_batches
        ]
        tables = [np.array(each["divergences"]) for each in found]
        quality[rule] = [
            {"kl": _mean(table), "change": _mean(table - tables[0])}
            | {"mean_refined": each["mean_refined"]}
            for table, each in zip(tables, found, strict=True)
        ]

    gates = {name: model.gate(name) for name in ("all", f"umia:{count:g}")}
    lengths = [n for n in settings.prompt_lengths if n <= model.architecture.context]
    decoding = [(gate, batch) for gate in gates.values() for batch in settings.batches]
    prefilling = [(gate, "prefill", length) for gate in gates.values() for length in lengths]
    decode = iter(run.timed(decode_rates, model, decoding, settings.tokens, settings.rounds))
    prefill = iter(run.timed(rates, model, prefilling, settings.rounds))
    return {
        "quality": {"batches": settings.quality_batches, "rules": quality},
        "decode": {"x": settings.batches}
        | {"gates": {name: [next(decode) for _ in settings.batches] for name in gates}},
        "prefill": {"x": lengths, "gates": {n: [next(prefill) for _ in lengths] for n in gates}},
    }


def _mean(values: np.ndarray) -> list[float]:
    return [values.mean(), standard_error(values)]


def draw(figure: Any, results: Results) -> None:
    (first, *others), quality = panels(figure, 3), results["quality"]
    for rule, points in quality["rules"].items():
        line(first, quality["batches"], [point["kl"] for point in points], rule)
    log_axis(first, "x", quality["batches"])
    label(first, "Quality under UMIA", "batch size", KL, ylim=(0, None))
    plots = [("decode", "batch size"), ("prefill", "prompt length (tokens)")]
    for axes, (phase, x_label) in zip(others, plots, strict=True):
        for name, points in results[phase]["gates"].items():
            line(axes, results[phase]["x"], points, name)
        log_axis(axes, "x", results[phase]["x"])
        label(axes, phase.capitalize(), x_label, "tokens/s, in total", ylim=(0, None))
