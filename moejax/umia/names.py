"""Gates by name, as the command line writes them."""

import re
from typing import Protocol

from moejax.errors import InputError
from moejax.umia.base import BASE, SKIP, Gate
from moejax.umia.calibration import Calibration, NeuronLevels
from moejax.umia.gates import Top


class Measured(Protocol):
    """Each is read only if the gate needs it."""

    @property
    def calibration(self) -> Calibration: ...

    @property
    def neuron_levels(self) -> NeuronLevels: ...


def split_gate_name(name: str) -> tuple[str, float | None]:
    """A gate's kind and its R, if it has one."""
    kind, colon, number = (part.strip() for part in name.lower().partition(":"))
    if kind in ("all", "none", "umia", "neurons") and not colon:
        return kind, None
    if kind not in ("top", "skip", "umia", "impact", "neurons"):
        raise InputError(
            f"unknown gate {name!r}; choose all, none, neurons:R, top:R, skip:R, umia:R or impact:R"
        )
    whole = kind in ("top", "skip")
    if not re.fullmatch(r"[0-9]+" if whole else r"[0-9]*\.?[0-9]+", number):
        raise InputError(
            f"gate {name!r} needs a {'whole ' * whole}number of experts, as in {kind}:2"
        )
    return kind, float(number)


def parse_gate(name: str, per_token: int, measured: Measured) -> Gate:
    """The gate called `name`, for a model that routes each token to `per_token` experts."""
    kind, budget = split_gate_name(name)
    if kind in ("all", "none"):
        return Top(per_token if kind == "all" else 0)
    if budget is None:
        calibration = measured.calibration
        if kind == "umia" and calibration.target:
            return calibration.umia_at(calibration.target)
        if kind == "umia" or calibration.neuron_budget is None:
            raise InputError(
                f"gate {kind!r} needs latency limits: run `moejax calibrate` with --prefill-latency"
                f" and --decode-latency, or give a budget, as in {kind}:2"
            )
        budget = calibration.neuron_budget.item()
    if budget > per_token:
        raise InputError(f"gate {name!r} is above the model's {per_token} experts per token")
    if kind in ("top", "skip"):
        return Top(budget, rest=BASE if kind == "top" else SKIP)
    if kind == "neurons":
        return measured.neuron_levels.gate(budget / per_token)
    return (measured.calibration.umia if kind == "umia" else measured.calibration.impact)(budget)
