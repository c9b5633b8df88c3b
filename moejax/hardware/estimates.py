"""Estimated rates: a product takes as long as its bytes or its arithmetic, whichever is longer."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from moejax.errors import InputError
from moejax.models.architecture import Architecture
from moejax.models.batch import CHUNKS
from moejax.models.head import SHORTLIST
from moejax.store.contents import Stored
from moejax.umia.latency import Rates
from moejax.umia.names import split_gate_name

# The share of plain reads' bandwidth that kernels reach: measured on hosts, assumed for GPUs.
_HOST_SHARE, _DEVICE_SHARE = 0.7, 0.6
_LAUNCH_SECONDS = 60e-6  # Assumed for a layer's kernels on a GPU, beyond their work.
_REFINING = ("gate_up_residual", "gate_up_high", "down_high", "neurons")
_GATHER_COST = 3  # A scattered neuron is unpacked for each token, which takes this much longer.


class Estimate(NamedTuple):
    """Attention over the cache is left out, so these are for short contexts."""

    prefill_tokens_per_s: float  # For a prompt of 512.
    decode_tokens_per_s: float
    decode_layer_s: float  # Of one layer with experts.


class _Side(NamedTuple):
    bytes_per_s: float
    products_per_s: float  # Of a weight and an input.


class Estimator:
    def __init__(
        self,
        architecture: Architecture,
        contents: Mapping[str, Stored],
        rates: Rates,
        share: float | None,
        on_disk: float,
    ) -> None:
        """GPUs hold a `share` of the base, or there are none. The pool has a share `on_disk`."""
        self._architecture, self._contents, self._share = architecture, contents, share
        self._refining = [name for name in _REFINING if name in contents]
        self._exchange_s, known = rates.exchange_s, rates.model_dump()
        host = _Side(_HOST_SHARE * rates.host_bytes_per_s, known["host_products_per_s"])
        gpu = _Side(
            rates.decode_kernel_bytes_per_s or _DEVICE_SHARE * known["device_bytes_per_s"],
            known["device_products_per_s"],
        )
        self._device = host if share is None else gpu
        byte_seconds = 1 / host.bytes_per_s + on_disk / known["disk_bytes_per_s"]
        self._pool = host._replace(bytes_per_s=1 / byte_seconds)

    @property
    def usual_gates(self) -> list[str]:
        per_token = self._architecture.experts.per_token
        kind, budgets = ("neurons", (2, 1)) if "neurons" in self._contents else ("impact", (3, 2))
        adaptive = [f"{kind}:{per_token * eighths / 8:g}" for eighths in budgets]
        return ["all", *adaptive, "none"] if self._refining else ["all"]

    def estimate(self, gate: str) -> Estimate:
        architecture, (kind, budget) = self._architecture, split_gate_name(gate)
        per_token, sparse = architecture.experts.per_token, architecture.sparse_layers
        refined = {"all": per_token, "none": 0}.get(kind, budget)
        if refined is None or refined > per_token:
            raise InputError(f"gate {gate!r} needs a number of experts, up to {per_token}")
        if kind == "neurons" and "neurons" not in self._contents:
            raise InputError(f"gate {gate!r} needs a recipe that stores neurons, such as default")
        used = refined if kind == "skip" else per_token

        def layer(tokens: int, index: int) -> float:
            seconds = self._dense(tokens, index) + _LAUNCH_SECONDS * (self._share is not None)
            if index not in sparse:
                return seconds
            return seconds + self._experts(tokens, used, refined, kind)

        def rate(tokens: int) -> float:
            layers = sum(layer(tokens, index) for index in range(architecture.depth))
            return tokens / (layers + self._head())

        return Estimate(rate(CHUNKS[-1]), rate(1), layer(1, sparse[0]))

    def _head(self) -> float:
        whole = self._seconds(self._device, self._architecture.head, 1, 1)
        if self._share is not None or "head_base" not in self._contents:
            return whole
        redone = SHORTLIST / self._architecture.vocabulary
        return self._seconds(self._device, "head_base", 1, 1) + redone * whole

    def _dense(self, tokens: int, layer: int) -> float:
        counts = {
            name: len(stored.stack.indices(layer))
            for name, stored in self._contents.items()
            if not stored.is_expert and name != "error_factors"
        }
        return sum(self._seconds(self._device, name, n, n * tokens) for name, n in counts.items())

    def _experts(self, tokens: int, used: float, refined: float, kind: str) -> float:
        scattered = kind == "neurons" and refined < used

        def run(side: _Side, name: str, per_token: float) -> float:
            count = self._architecture.experts.count  # Routing is taken to be even.
            distinct = count * (1 - (1 - per_token / count) ** tokens)
            cost = _GATHER_COST if scattered and name == "neurons" else 1
            return self._seconds(side, name, distinct, cost * per_token * tokens)

        def base(side: _Side) -> float:
            return run(side, "gate_up", used) + run(
                side, "down", used if scattered else used - refined
            )

        refined *= bool(self._refining)
        host = sum(run(self._pool, name, refined) for name in self._refining)
        if self._share is None:
            return host + base(self._pool)
        host += (1 - self._share) * base(self._pool)
        # The host starts from the base gate and up of its experts or, under a late gate, of all.
        first = used if kind in ("impact", "neurons") else refined
        before = self._share * run(self._device, "gate_up", first)
        return max(self._share * base(self._device), before + host + self._exchange_s * (host > 0))

    def _seconds(self, side: _Side, name: str, matrices: float, inputs: float) -> float:
        stored = self._contents[name]
        return max(
            matrices * stored.entry_bytes / side.bytes_per_s,
            inputs * math.prod(stored.stack.shape) / side.products_per_s,
        )
