"""Gates by name, as the command line writes them."""

import re
from collections.abc import Callable

from moejax.errors import InputError
from moejax.umia.base import BASE, SKIP, Gate
from moejax.umia.calibration import Calibration
from moejax.umia.gates import Top


def split_gate_name(name: str) -> tuple[str, float | None]:
    """A gate's kind and its R, if it has one."""
    kind, colon, number = (part.strip() for part in name.lower().partition(":"))
    if kind in ("all", "none", "umia") and not colon:
        return kind, None
    if kind not in ("top", "skip", "umia", "impact"):
        raise InputError(
            f"unknown gate {name!r}; choose all, none, top:R, skip:R, umia:R or impact:R"
        )
    whole = kind in ("top", "skip")
    if not re.fullmatch(r"[0-9]+" if whole else r"[0-9]*\.?[0-9]+", number):
        raise InputError(
            f"gate {name!r} needs a {'whole ' * whole}number of experts, as in {kind}:2"
        )
    return kind, float(number)


def parse_gate(name: str, per_token: int, calibration: Callable[[], Calibration]) -> Gate:
    """The gate called `name`, for a model that routes each token to `per_token` experts."""
    kind, budget = split_gate_name(name)
    if kind in ("all", "none"):
        return Top(per_token if kind == "all" else 0)
    if budget is None:
        if (target := calibration().target) is None:
            raise InputError(
                "gate 'umia' needs latency limits: run `moejax calibrate` with --prefill-latency"
                " and --decode-latency, or give a budget, as in umia:2"
            )
        return calibration().umia_at(target)
    if budget > per_token:
        raise InputError(f"gate {name!r} is above the model's {per_token} experts per token")
    if kind in ("top", "skip"):
        return Top(budget, rest=BASE if kind == "top" else SKIP)
    return calibration().umia(budget) if kind == "umia" else calibration().impact(budget)
