"""Estimated rates: what each layer's work takes on the processor that does it."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from moejax.errors import InputError
from moejax.hardware.processors import GpuProcessor, HostProcessor, Processor
from moejax.hardware.work import layer_work
from moejax.models.architecture import Architecture
from moejax.models.batch import CHUNKS
from moejax.models.head import SHORTLIST
from moejax.store.contents import Stored
from moejax.umia.latency import KernelRates, Rates
from moejax.umia.names import split_gate_name

_REFINING = ("gate_up_residual", "gate_up_high", "down_high", "neurons")
_DECODED = 128  # Tokens, over which `bench` takes its mean.
_GATHER_COST = 2  # The head's likeliest rows lie apart, and take this much longer than a matrix's.


class Estimate(NamedTuple):
    """Of what `bench` measures."""

    prefill_tokens_per_s: float  # For a prompt of 512.
    decode_tokens_per_s: float
    decode_layer_s: float  # The mean of the layers with experts.


class Estimator:
    def __init__(
        self,
        architecture: Architecture,
        contents: Mapping[str, Stored],
        rates: Rates,
        kernels: KernelRates,
        share: float | None,
        on_disk: float,
    ) -> None:
        """GPUs hold a `share` of the base, or there are none. The pool has a share `on_disk`."""
        self._architecture, self._contents, self._share = architecture, contents, share
        self._refining = [name for name in _REFINING if name in contents]
        self._exchange_s, host = rates.exchange_s, HostProcessor(kernels, rates.host_bytes_per_s)
        self._device: Processor = host if share is None else GpuProcessor.of(rates)
        assert rates.disk_bytes_per_s
        self._pool = host._replace(disk_byte_s=on_disk / rates.disk_bytes_per_s)

    @property
    def usual_gates(self) -> list[str]:
        per_token = self._architecture.experts.per_token
        kind, budgets = ("neurons", (2, 1)) if "neurons" in self._contents else ("impact", (3, 2))
        adaptive = [f"{kind}:{per_token * eighths / 8:g}" for eighths in budgets]
        return ["all", *adaptive, "none"] if self._refining else ["all"]

    def estimate(self, gate: str, depth: int = 0) -> Estimate:
        """Decoding starts after `depth` tokens."""
        architecture, (kind, budget) = self._architecture, split_gate_name(gate)
        per_token, sparse = architecture.experts.per_token, architecture.sparse_layers
        refined = {"all": per_token, "none": 0}.get(kind, budget)
        if kind in ("own", "saved", "latency"):
            raise InputError(
                f"a plan runs no gate, so it cannot tell how much {gate!r} refines; name a"
                " built-in gate with that budget, as in neurons:2 or impact:3"
            )
        if refined is None or refined > per_token:
            raise InputError(f"gate {gate!r} needs a number of experts, up to {per_token}")
        if kind == "neurons" and "neurons" not in self._contents:
            raise InputError(f"gate {gate!r} needs a recipe that stores neurons, such as default")
        used = refined if kind == "skip" else per_token

        @functools.cache
        def layer(index: int, tokens: int, before: int) -> float:
            work = layer_work(architecture, index, tokens, before)
            seconds = self._dense(tokens, index) + self._device.rest(work)
            return seconds + (self._experts(tokens, used, refined, kind) if index in sparse else 0)

        alike = [architecture.kinds.index(each) for each in architecture.kinds]
        prompt, outside = min(CHUNKS[-1], architecture.context), self._outside()
        prefill = [layer(index, prompt, 0) for index in alike]
        decode = [layer(index, 1, depth + _DECODED // 2) for index in alike]
        mean = sum(decode[index] for index in sparse) / len(sparse)
        return Estimate(prompt / (sum(prefill) + outside), 1 / (sum(decode) + outside), mean)

    def _outside(self) -> float:
        architecture, device = self._architecture, self._device
        head = device.product(self._contents[architecture.head], 1, 1)
        if self._share is None and "head_base" in self._contents:
            head *= _GATHER_COST * SHORTLIST / architecture.vocabulary
            head += device.product(self._contents["head_base"], 1, 1)
        return head + device.step(architecture.vocabulary)

    def _dense(self, tokens: int, layer: int) -> float:
        """Tables, and what belongs to single experts, are hardly read."""
        return sum(
            self._device.product(self._contents[name], stack.per_layer, stack.per_layer * tokens)
            for name, stack in self._architecture.stacks.items()
            if layer in stack.layers and stack.parts and stack.kind in ("dense", "float")
        )

    def _experts(self, tokens: int, used: float, refined: float, kind: str) -> float:
        scattered = kind == "neurons" and 0 < refined < used

        def run(side: Processor, name: str, per_token: float, share: float = 1) -> float:
            count = self._architecture.experts.count  # Routing is taken to be even.
            distinct = count * (1 - (1 - per_token / count) ** tokens)
            return side.product(self._contents[name], distinct, per_token * tokens, share)

        def base(side: Processor) -> float:
            low = used if scattered else used - refined
            return run(side, "gate_up", used) + run(side, "down", low)

        refined *= bool(self._refining)
        spread = (used, refined / used) if scattered else (refined, 1)
        host = sum(run(self._pool, name, *spread) for name in self._refining)
        if self._share is None:
            return host + base(self._pool)
        host += (1 - self._share) * base(self._pool)
        # The host starts from the base gate and up of its experts or, under a late gate, of all.
        first = used if kind in ("impact", "neurons") else refined
        before = self._share * run(self._device, "gate_up", first)
        return max(self._share * base(self._device), before + host + self._exchange_s * (host > 0))
