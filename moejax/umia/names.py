"""Gates by name, as the command line writes them."""

import re
from collections.abc import Callable, Iterable
from typing import Protocol, Self

import numpy as np

from moejax.errors import InputError
from moejax.umia.base import BASE, SKIP, Gate
from moejax.umia.calibration import Calibration, NeuronLevels
from moejax.umia.gates import Paced, Top

SAVED_NAME = "[a-z0-9][a-z0-9_.-]{0,63}"
_KINDS = "all", "none", "neurons", "top", "skip", "umia", "impact", "latency"


class OwnGate(str):
    """A gate that is shown by a name. No text can become one, except on the command line."""

    load: Callable[[], Gate]

    def __new__(cls, name: str, load: Callable[[], Gate]) -> Self:
        vars(self := super().__new__(cls, name)).update(load=load)
        return self


class Measured(Protocol):
    """Each is read only if the gate needs it."""

    @property
    def calibration(self) -> Calibration: ...

    @property
    def has_neurons(self) -> bool: ...

    @property
    def neuron_levels(self) -> NeuronLevels: ...

    def saved_gate(self, name: str) -> Gate: ...


def unknown_gate(name: str, saved: Iterable[str] = ()) -> InputError:
    built_in = "all, none, neurons:R, top:R, skip:R, umia:R, impact:R or latency:MS"
    choices = ", ".join([*sorted(saved), built_in])
    advice = "; only --gate on the command line takes a file" * (".py:" in name.lower())
    return InputError(f"unknown gate {name!r:.200}; choose {choices}{advice}")


def name_to_save(name: str) -> str:
    """Like the built-in names, it is the same in any letter case."""
    if not isinstance(name, str) or not is_saved_name(name):
        raise InputError(
            f"cannot save a gate as {name!r:.80}: a name has 1 to 64 ASCII letters, digits, dots,"
            " hyphens and underscores, starts with a letter or digit, does not end in .py, and is"
            f" none of {', '.join(_KINDS)}"
        )
    return name.strip().lower()


def is_saved_name(name: str) -> bool:
    """Whether a gate could be saved under it."""
    key = name.strip().lower()
    return bool(re.fullmatch(SAVED_NAME, key)) and key not in _KINDS and not key.endswith(".py")


def split_gate_name(name: str) -> tuple[str, float | None]:
    """A gate's kind and its R, if it has one. The kinds `own` and `saved` are not built in."""
    if isinstance(name, OwnGate):
        return "own", None
    if is_saved_name(name):
        return "saved", None
    kind, colon, number = (part.strip() for part in name.lower().partition(":"))
    if kind in ("all", "none", "umia", "neurons") and not colon:
        return kind, None
    if kind == "latency":
        if not re.fullmatch(r"[0-9]*\.?[0-9]+", number) or not float(number):
            raise InputError(f"gate {name!r} needs the milliseconds of a token, as in latency:20")
        return kind, float(number)
    if kind not in ("top", "skip", "umia", "impact", "neurons"):
        raise unknown_gate(name)
    whole = kind in ("top", "skip")
    if not re.fullmatch(r"[0-9]+" if whole else r"[0-9]*\.?[0-9]+", number):
        raise InputError(
            f"gate {name!r} needs a {'whole ' * whole}number of experts, as in {kind}:2"
        )
    return kind, float(number)


def parse_gate(name: str, per_token: int, measured: Measured) -> Gate:
    """The gate called `name`, for a model that routes each token to `per_token` experts."""
    if isinstance(name, OwnGate):
        return name.load()
    kind, budget = split_gate_name(name)
    if kind == "saved":
        return measured.saved_gate(name.strip().lower())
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
    if kind == "latency":
        if measured.has_neurons:
            return measured.neuron_levels.paced(budget / 1000)
        return Paced(
            Top(per_token), np.linspace(0, 1, per_token + 1, dtype=np.float32), budget / 1000
        )
    if budget > per_token:
        raise InputError(f"gate {name!r} is above the model's {per_token} experts per token")
    if kind in ("top", "skip"):
        return Top(budget, rest=BASE if kind == "top" else SKIP)
    if kind == "neurons":
        return measured.neuron_levels.gate(budget / per_token)
    return (measured.calibration.umia if kind == "umia" else measured.calibration.impact)(budget)
