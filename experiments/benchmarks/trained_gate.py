"""Trains a gate, and sets it beside the built-in one of its granularity at equal host bytes.

Calibrate STORE on the training text first. Only the gate `neurons` can do without, since what
`calibrate` would measure for it is then measured here. Prints a line of JSON for each gate.
"""

import argparse
import json
import time
from pathlib import Path

import moejax
from moejax.evaluation.quality import Quality
from moejax.neuron_levels import measure_levels
from moejax.progress import quietly
from moejax.text.corpus import WINDOW, read_corpus


def figures(quality: Quality) -> dict[str, float]:
    return {name: getattr(quality, name) for name in ("kl", "mean_refined", "host_bytes_per_token")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--reference", required=True)
    parser.add_argument("--train", type=Path, required=True)
    parser.add_argument("--text", type=Path, required=True, help="Held out.")
    parser.add_argument("--gates", nargs="+", default=["neurons:1", "impact:3"])
    parser.add_argument("--train-windows", type=int, default=16)
    parser.add_argument("--windows", type=int, default=12)
    options = parser.parse_args()
    model, original = moejax.load(options.store), moejax.load(options.reference)
    train = model.windows(read_corpus(options.train), options.train_windows, WINDOW, spread=True)
    held_out = model.windows(read_corpus(options.text), options.windows, WINDOW, spread=True)
    if not model.is_calibrated and model.has_neurons:
        vars(model)["neuron_levels"] = measure_levels(model, train, quietly)

    def quality(gate: moejax.Gate) -> Quality:
        ids = held_out.ravel()
        return moejax.evaluate(model, ids, reference=original, gate=gate, windows=len(held_out))

    for name in options.gates:
        built_in, started = model.gate(name), time.process_time()
        kind, _, wanted = name.partition(":")
        trained = moejax.train_gate(
            model,
            built_in.replace(modulators=(moejax.Learned(model),)),
            train.ravel(),
            float(wanted),
            reference=original,
            windows=len(train),
        )
        seconds, after = time.process_time() - started, quality(trained)
        # The built-in gate gets the bytes that the trained one took on the held-out text.
        budget = after.mean_refined
        for _round in range(2):
            before = quality(model.gate(f"{kind}:{budget:.3f}"))
            budget *= after.mean_refined / before.mean_refined
        change, error = after.minus(before)
        result = {"gate": name, "built_in": figures(before), "trained": figures(after)}
        result |= {"change": change / before.kl, "error": error / before.kl}
        print(json.dumps(result | {"training_cpu_seconds": seconds}), flush=True)


if __name__ == "__main__":
    main()
