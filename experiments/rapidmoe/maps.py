"""Figure 14: where gates refine while the model answers prompts, by layer, by phase and by step."""

from typing import Any

import numpy as np
from harness.figures import Results, estimate, label, panels
from harness.run import Run

from moejax import Gate, Model
from rapidmoe.measures import budget


def refinement(model: Model, gate: Gate, ids: np.ndarray, tokens: int) -> Results:
    """Experts refined in each layer: on average for the prompt, and for each step of the reply."""
    routing = model.routing(ids, gate)
    reply = model.stream(ids, gate=gate, max_tokens=tokens).finish()
    return {"prefill": routing.refined.sum(axis=-1).mean(axis=1), "decode": reply.refined}


def measure(run: Run) -> Results:
    model, settings, gates = run.inputs.model, run.settings, {}
    prompts = [model.encode(prompt) for prompt in run.inputs.prompts(settings.prompts)]
    for name in (f"{kind}:{budget(run):g}" for kind in settings.kinds):
        found = [
            run.saved.once(refinement, model, model.gate(name), ids, settings.tokens)
            for ids in prompts
        ]
        prefill = np.array([each["prefill"] for each in found])
        replies = [np.array(each["decode"]) for each in found]
        decode = np.array([reply.mean(axis=0) for reply in replies])
        gates[name] = {
            "prefill": estimate(prefill.mean(axis=1)),
            "decode": estimate(decode.mean(axis=1)),
            "prefill_minus_decode": estimate(prefill.mean(axis=1) - decode.mean(axis=1)),
            "prefill_by_layer": prefill.mean(axis=0),
            "decode_by_layer": decode.mean(axis=0),
            "deviation_between_steps": np.mean([reply.mean(axis=1).std() for reply in replies]),
            "longest_reply": max(replies, key=len),
        }
    return {"gates": gates, "per_token": model.architecture.experts.per_token}


def draw(figure: Any, results: Results) -> None:
    gates, most = results["gates"], results["per_token"]
    grid = panels(figure, 2, len(gates), height=2.7)
    for left, right, (name, each) in zip(grid[::2], grid[1::2], gates.items(), strict=True):
        for phase in ("prefill", "decode"):
            left.plot(each[f"{phase}_by_layer"], ".-", label=f"{phase} ({each[phase][0]:.2f})")
        label(left, name, "layer", "experts refined", ylim=(0, most * 1.03))
        image = right.imshow(
            np.transpose(each["longest_reply"]), aspect="auto", origin="lower", vmin=0, vmax=most
        )
        right.grid(False)
        label(right, f"{name}, in one reply", "step", "layer")
        figure.colorbar(image, ax=right, label="experts refined")
