"""Reruns the experiments of RapidMoE and vExpert. docs/experiments.md describes each.

    python experiments/reproduce.py gates --model granite-split --text test.txt
    python experiments/reproduce.py vexpert --traces prose.npz code.npz

Each writes NAME.json and NAME.png. An experiment is a module in rapidmoe/ or vexpert/ with
`measure(run)` and `draw(figure, results)`, and a file of settings in configs/experiments/.
"""

import argparse
import importlib
import sys
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from harness.inputs import Inputs, MissingInputError
from harness.run import Run, hardware, say, versions
from harness.saved import VERSION, Saved, write
from harness.settings import FOLDER, load_settings

import moejax
from moejax import InputError
from moejax.evaluation.figures import new_figure, save
from moejax.files import read_json

PAPERS = ("rapidmoe", "vexpert")
EXPERIMENTS = {
    path.stem: paper
    for paper in PAPERS
    for path in sorted((Path(__file__).parent / paper).glob("*.py"))
    if (FOLDER / f"{path.stem}.toml").exists()
}


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="A TEXT is a file of text or JSON Lines, or a data set: hub:NAME:CONFIG:SPLIT.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, names = parser.add_argument, [*PAPERS, *EXPERIMENTS]
    add("names", nargs="+", type=str.lower, choices=names, metavar="NAME", help=", ".join(names))
    add("--model", help="a split store, a Hugging Face folder or a hub id")
    add("--reference", help="the original model; by default the store's source")
    add("--text", nargs="+", help="to score on (the first), or one for each workload of a replay")
    add("--calibration", nargs="+", metavar="TEXT", help="to fit gates on")
    add("--prompts", metavar="TEXT", help="one to a line")
    add("--mmlu", metavar="TEXT", help="rows of question, choices and answer")
    add("--gsm8k", metavar="TEXT", help="rows of question and answer")
    add("--traces", nargs="+", type=Path, help="to replay, in place of the model's on --text")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="change a setting")
    add("--quick", action="store_true", help="with the smallest settings, as a test")
    add("--seed", type=int, default=0)
    add("--backend", help="cpu, hybrid or reference")
    add("--threads", type=int)
    add("--output", "-o", type=Path, default=Path("results"), help="a folder; by default results")
    add("--fresh", action="store_true", help="use no saved measurement, as after changing moejax")
    add("--retime", action="store_true", help="use no saved timing")
    add("--redraw", action="store_true", help="only draw the figure again, from the JSON")
    return parser.parse_args(arguments)


def reproduce(name: str, settings: dict[str, Any], inputs: Inputs, saved: Saved) -> None:
    experiment, options = importlib.import_module(f"{EXPERIMENTS[name]}.{name}"), inputs.options
    record, picture = options.output / f"{name}.json", options.output / f"{name}.png"
    figure = new_figure(picture)
    if not options.redraw:
        say(f"Running {name}")
        results = experiment.measure(Run(types.SimpleNamespace(**settings), inputs, saved))
        if jax.process_index():
            return
        sources = ("model", "reference", "text", "calibration", "prompts", "mmlu", "gsm8k")
        named = {key: value for key in sources if (value := getattr(options, key))}
        content = {
            "version": VERSION,
            "experiment": name,
            "settings": settings | {"seed": options.seed},
            "inputs": named | ({"traces": [*map(str, options.traces)]} if options.traces else {}),
            "versions": versions(),
            "hardware": hardware(options.threads),
            "backend": results.pop("backend", None) or inputs.model.describe(),
            "results": results,
        }
        write(record, content)
    experiment.draw(figure, read_json(record)["results"])
    save(figure, picture)
    say(f"Wrote {record} and {picture}")


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    names = [name for name, paper in EXPERIMENTS.items() if {name, paper} & set(options.names)]
    try:
        if options.seed < 0:
            raise InputError("the seed must be at least 0")
        settings = load_settings(names, options.set, quick=options.quick)
        if "processes" in names and not options.redraw:
            options.mesh = moejax.distributed.init()  # Before JAX computes anything.
        options.output.mkdir(parents=True, exist_ok=True)
        inputs, saved = Inputs(options), Saved(options.output / "saved", fresh=options.fresh)
        left_out = []
        for name in names:
            try:
                reproduce(name, settings[name], inputs, saved)
            except MissingInputError as error:
                if name in options.names:
                    raise InputError(f"{name} cannot run: {error}") from None
                left_out.append(f"{name} ({error})")
        if len(left_out) == len(names):
            raise InputError(f"nothing can run: {', '.join(left_out)}")
        if left_out:
            say(f"Left out: {', '.join(left_out)}")
    except (InputError, OSError) as error:
        say(f"error: {error}")
        sys.exit(2)


if __name__ == "__main__":
    main()
