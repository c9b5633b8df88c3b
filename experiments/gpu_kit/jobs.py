"""What the jobs do: `python -m gpu_kit.jobs SITE FUNCTION JSON`.

Each function yields its findings as it makes them, so a crash keeps the earlier ones, and raises
if it fails.
"""

import collections
import functools
import importlib.machinery
import importlib.metadata
import itertools
import json
import os
import socket
import statistics
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
import tomli_w

import moejax
from gpu_kit.comparisons import DecodeProducts, in_turns, speedup, timed
from gpu_kit.runner import FINDINGS

Findings = Iterator[dict[str, Any]]
Device = Literal["gpu", "cpu"]
System = dict[str, Any]  # A `store`, the settings of its `hybrid` backend, and a `gate`.

_CHECK_THREADS = 2  # Several checks run at once, and idle host threads spin.
_AGREEMENT = 0.2
_SAME_PRODUCT = 0.02  # Rounding inputs to int8 is a noise of 0.7%, and bfloat16 one of 0.3%.
_CHOSEN = 8  # Experts for a token, in both models.
_TRACED_TOKENS, _TRACED_NAMES = 8, 20


class Failure(Exception):
    """A job ran to its end, and what it found is wrong."""


def software() -> Findings:
    # Of two distributions with one name, the first on the path is the one that is imported.
    found = reversed(list(importlib.metadata.distributions()))
    yield {"packages": {each.name: each.version for each in found}}
    yield {"network_interfaces": [name for _, name in socket.if_nameindex()]}
    yield {"devices": [f"{each.platform}: {each.device_kind}" for each in jax.devices()]}
    yield {"platform_version": jax.devices()[0].client.platform_version}


def list_checks(device: Device) -> Findings:
    from moejax.hardware.doctor import prepare

    doctor = prepare(moejax.Hybrid(device=device), _CHECK_THREADS)
    yield {"machine": doctor.machine, "checks": [trial.name for trial in doctor.trials]}


def check(check: str, device: Device) -> Findings:
    from moejax.hardware.doctor import prepare

    doctor = prepare(moejax.Hybrid(device=device), _CHECK_THREADS)
    [outcome] = [doctor.check(trial) for trial in doctor.trials if trial.name == check]
    yield {"error": outcome.error, "limit": outcome.limit}
    if not outcome.ok:
        raise Failure(outcome.failure or "the error is not within the limit")


def hardware(device: Device, widths: tuple[int, int], output: str | None) -> Findings:
    from moejax.hardware.doctor import prepare, profile_of

    doctor, figures = prepare(moejax.Hybrid(device=device), None), {}
    yield doctor.machine
    for found in doctor.figures(*widths):
        figures.update(found)
        yield found
    if output:
        Path(output).write_text(tomli_w.dumps(profile_of(figures).model_dump(exclude_none=True)))


def decode_kernel(
    device: Device, widths: dict[str, tuple[int, int]], least_bytes: int, calls: int, rounds: int
) -> Findings:
    """The base's two products, with each model's width and its experts' inner width."""
    from moejax.engine.hybrid import kernels_for
    from moejax.models.architecture import RoutedExperts
    from moejax.resplit.recipe import load_recipe
    from moejax.store.manifest import stored_layouts
    from moejax.store.synthetic import plain_architecture

    settings = moejax.Hybrid(device=device)
    kernels = kernels_for(settings, settings.find_devices()[0])
    for (model, (width, inner)), stack in itertools.product(widths.items(), ("gate_up", "down")):
        architecture = plain_architecture(width, RoutedExperts(_CHOSEN, _CHOSEN, inner), 1)
        layout, name = (
            stored_layouts(architecture, load_recipe("default"))[stack],
            f"{model}.{stack}",
        )
        products = DecodeProducts(kernels, layout, _CHOSEN, least_bytes, one_input=stack != "down")
        found, expected = (products.results(way)[-1][0] for way in ("kernel", "bfloat16"))
        error = median_error(np.asarray(found), np.asarray(expected, np.float32))
        if error is None or error > _SAME_PRODUCT:
            raise Failure(f"{name} differs from the product in bfloat16 by {error}")
        seconds = in_turns(products.runs(calls), rounds)
        yield {
            f"{name}.share_of_reads": speedup(seconds["kernel"], seconds["reads"]),
            f"{name}.over_bfloat16": speedup(seconds["kernel"], seconds["bfloat16"]),
            name: {"bytes": products.nbytes, "error": error, "seconds": seconds},
        }


def agreement(store: str, hybrid: dict[str, Any]) -> Findings:
    """`doctor`'s matrices are small; this compares logits at the model's own widths.

    Rounding flips the router's near-ties for some tokens, so the median token is what counts.
    """

    def logits(model: moejax.Model) -> dict[str, np.ndarray]:
        ids, gate, rows = _random_ids(model, 150), model.gate("top:3"), []
        step, cache = jax.jit(model.step), model.new_cache(1, 256)
        for token in ids[:16, None]:
            row, cache, _ = step(model.params, cache, token, gate)
            rows.append(np.asarray(row[0]))
        model.check(cache)
        return {"decode_error": np.stack(rows), "prefill_error": model.logits(ids, gate)}

    with jax.default_device(jax.devices("cpu")[0]):
        expected = logits(moejax.load(store, "cpu", threads=_CHECK_THREADS))
    found = logits(moejax.load(store, moejax.Hybrid(**hybrid), threads=_CHECK_THREADS))
    errors = {name: median_error(found[name], rows) for name, rows in expected.items()}
    yield errors | {"limit": _AGREEMENT}
    if not all(error is not None and error <= _AGREEMENT for error in errors.values()):
        raise Failure("the error is not within the limit")


def median_error(found: np.ndarray, expected: np.ndarray) -> float | None:
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    return float(np.median(errors)) if np.isfinite(errors).all() else None


def rates(system: System, prompt_tokens: int, decoded_tokens: int, repeats: int) -> Findings:
    """Medians over the repeats, after a round that compiles."""
    subject = _Subject(**system)
    yield subject.describe()
    times = [subject.decode(decoded_tokens, seed) for seed in range(1 + repeats)]
    refined = float(np.mean(subject.refined[1:]))
    yield _rate("decode", decoded_tokens, times) | {"decode_refined": refined}
    times = [subject.prefill(prompt_tokens, seed) for seed in range(1 + repeats)]
    yield _rate("prefill", prompt_tokens, times)
    routing = subject.model.routing(_random_ids(subject.model, prompt_tokens), subject.gate)
    yield {"prefill_refined": float(routing.amounts.sum(axis=-1).mean())}


def against_baselines(
    system: System,
    baselines: dict[str, System],
    prompt_tokens: int,
    decoded_tokens: int,
    rounds: int,
) -> Findings:
    """How many times as fast as each the system is, when the two take turns."""
    own = _Subject(**system)
    yield {"hybrid": own.describe()}
    for name, baseline in baselines.items():
        pair = {"hybrid": own, name: _Subject(**baseline)}
        yield {name: pair[name].describe()}
        for phase, tokens in [("decode", decoded_tokens), ("prefill", prompt_tokens)]:
            runs = {key: functools.partial(getattr(pair[key], phase), tokens) for key in pair}
            seconds = in_turns(runs, rounds)
            yield {
                f"{phase}_over_{name}": speedup(*seconds.values()),
                f"{phase}_against_{name}": {"tokens": tokens, "seconds": seconds},
            }


class _Subject:
    """A model and a gate, whose runs return their seconds."""

    def __init__(self, store: str, hybrid: dict[str, Any], gate: str) -> None:
        self.model = moejax.load(store, moejax.Hybrid(**hybrid))
        vars(self.model.executor)["refill_slots"] = lambda: None  # That would be timed too.
        self.gate, self._gate_name = _gate(self.model, gate), gate
        self.refined: list[float] = []  # In each decode, for an average token and layer.

    def describe(self) -> dict[str, Any]:
        return {"gate": self._gate_name, "model": self.model.describe()}

    def decode(self, tokens: int, seed: int) -> float:
        seconds, counts = timed(_decode, self.model, self.gate, tokens, seed)
        self.refined.append(counts.mean())
        return seconds

    def prefill(self, tokens: int, seed: int) -> float:
        model, prompt = self.model, _random_ids(self.model, tokens, seed)
        cache = jax.block_until_ready(model.new_cache(1, tokens))
        seconds, (logits, cache) = timed(model.prefill, cache, [prompt], self.gate)
        model.check(cache)
        if not np.isfinite(logits).all():
            raise Failure("the prompt's logits are not finite")
        return seconds


def trace(store: str, hybrid: dict[str, Any], gate: str, output: str) -> Findings:
    model = moejax.load(store, moejax.Hybrid(**hybrid))
    _decode(model, gate, _TRACED_TOKENS, seed=0)
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace("trace", profiler_options=options):
        _decode(model, gate, _TRACED_TOKENS, seed=1)
    with tarfile.open(output, "w:gz") as archive:
        archive.add("trace")
    [path] = Path("trace").rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    longest = {plane.name: events for plane in planes if (events := _longest_events(plane))}
    yield {"gate": gate, "tokens": _TRACED_TOKENS, "longest_events": longest}
    wanted = "/device:GPU" if hybrid["device"] == "gpu" else "/host:CPU"
    if not any(name.startswith(wanted) for name in longest):
        raise Failure(f"the profiler recorded nothing on {wanted}")


def _longest_events(plane: Any) -> list[dict[str, Any]]:
    durations = collections.defaultdict(list)
    for line in plane.lines:
        for event in line.events:
            durations[event.name[:100]].append(event.duration_ns / 1000)
    names = sorted(durations, key=lambda name: -sum(durations[name]))[:_TRACED_NAMES]
    return [
        {"name": name, "count": len(durations[name]), "total_us": round(sum(durations[name]), 1)}
        for name in names
    ]


def _gate(model: moejax.Model, name: str) -> moejax.Gate:
    """Random experts are all alike, so the adaptive gates get even measurements, and are fitted."""
    kind, _, budget = name.partition(":")
    even = np.ones((len(model.architecture.sparse_layers), model.architecture.experts.count), "f")
    if kind == "impact":
        gate = moejax.Impact(gains=even)
    elif kind == "umia":
        gate = moejax.Threshold(moejax.Spatial(layer_kl=even[:, 0]), moejax.Temporal())
    else:
        return model.gate(name)
    return moejax.fit(model, gate, _random_ids(model, 512), float(budget), windows=1)


def _decode(model: moejax.Model, gate: Any, tokens: int, seed: int) -> np.ndarray:
    """It samples: a greedy random model can repeat a token, whose experts would stay in a cache."""
    options = {"max_tokens": tokens, "temperature": 1.0, "seed": seed, "ignore_stop": True}
    return model.stream([seed], gate=gate, **options).finish().refined


def _random_ids(model: moejax.Model, count: int, seed: int = 0) -> np.ndarray:
    generator = np.random.default_rng(seed)
    return generator.integers(model.architecture.vocabulary, size=count, dtype="i4")


def _rate(phase: str, tokens: int, seconds: list[float]) -> dict[str, Any]:
    rate = tokens / statistics.median(seconds[1:])
    return {f"{phase}_tokens_per_s": rate, f"{phase}_tokens": tokens, f"{phase}_seconds": seconds}


def require_from(site: Path) -> None:
    """Whatever `site` has must have been imported from there, not from some other install."""
    for name, module in list(sys.modules.items()):
        if importlib.machinery.PathFinder.find_spec(name.partition(".")[0], [str(site)]):
            file = vars(module).get("__file__")
            if file and not Path(file).is_relative_to(site):
                raise Failure(f"{name} came from {file}, not from the kit")


def _report(findings: dict[str, Any]) -> None:
    with Path(os.environ[FINDINGS]).open("a") as file:
        print(json.dumps(findings), file=file)


def main() -> None:
    site, name, arguments = sys.argv[1:]
    try:
        for findings in globals()[name](**json.loads(arguments)):
            require_from(Path(site))
            _report(findings)
    except Exception as error:
        _report({"reason": " ".join(f"{type(error).__name__}: {error}".split())[:500]})
        raise


if __name__ == "__main__":
    main()
