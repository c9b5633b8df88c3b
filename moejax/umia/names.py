"""Gates by name, as the command line writes them."""

from moejax.errors import InputError
from moejax.umia.base import BASE, SKIP, Gate
from moejax.umia.gates import Top


def parse_gate(name: str, per_token: int) -> Gate:
    """The gate called `name`, for a model that routes each token to `per_token` experts."""
    kind, colon, budget = name.strip().lower().partition(":")
    if kind in ("all", "none") and not colon:
        return Top(per_token if kind == "all" else 0)
    if kind not in ("top", "skip"):
        raise InputError(f"unknown gate {name!r}; choose all, none, top:R or skip:R")
    if not (budget.isascii() and budget.isdigit() and len(budget) < 10):
        raise InputError(f"gate {name!r} needs a whole number of experts, as in {kind}:2")
    if int(budget) > per_token:
        raise InputError(f"gate {name!r} is above the model's {per_token} experts per token")
    return Top(int(budget), BASE if kind == "top" else SKIP)
