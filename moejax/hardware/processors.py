"""How long the host and a GPU take for a product, and for the rest of a layer."""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np

from moejax.hardware.work import Work
from moejax.resplit.formats import Layout
from moejax.resplit.records import RecordLayout
from moejax.store.contents import Stored
from moejax.umia.latency import KernelRates, Rates

BITS = 2, 3, 4, 6, 8  # Of the formats whose rates are known. Others lie between them.
TOKENS = 1, 4, 16, 64  # For each matrix or record, likewise.
_RECORD_START = 512  # Finding a record and starting on its two parts costs as much as these bytes.
_STEP_CALLS = 64  # Outside the layers: the embedding, positions, sampling and the loop.
# Assumed for a GPU: its kernels' share of the read bandwidth, the time to launch a layer's, and
# how much longer arithmetic takes on a recurrent state than on weights.
_DEVICE_SHARE, _LAUNCH_SECONDS, _RECURRENCE_COST = 0.6, 60e-6, 100


class Processor(Protocol):
    def product(self, stored: Stored, matrices: float, inputs: float, share: float = 1) -> float:
        """Seconds for so many inputs, spread over so many matrices.

        Of records, each input takes a `share`.
        """

    def rest(self, work: Work) -> float: ...

    def step(self, vocabulary: int) -> float:
        """What a step takes outside its layers and its head."""


def record_bytes(layout: RecordLayout) -> int:
    """What an expert's records count as."""
    return layout.nbytes + layout.tiles * _RECORD_START


class HostProcessor(NamedTuple):
    """Its time for a weight is measured, and has both reading and arithmetic."""

    kernels: KernelRates
    bytes_per_s: float
    disk_byte_s: float = 0  # The time that a byte waits for the disk, on average.

    def product(self, stored: Stored, matrices: float, inputs: float, share: float = 1) -> float:
        if not inputs:
            return 0
        rates, layout, each = self.kernels, stored.layout, inputs / matrices
        read = matrices * stored.entry_bytes * (1 - (1 - share) ** each)
        if isinstance(layout, RecordLayout):
            curve = rates.whole_bytes_per_s if share == 1 else rates.scattered_bytes_per_s
            seconds = matrices * record_bytes(layout) * _seconds(curve, each * share)
        elif isinstance(layout, Layout):
            by_bits = [_seconds(getattr(rates, f"products_per_s_{n}_bits"), each) for n in BITS]
            weight = float(np.interp(sum(layout.tiling.half_bits) / 2, BITS, by_bits))
            seconds = matrices * padded_weights(layout) * weight
        else:
            products = inputs * math.prod(stored.stack.shape)
            seconds = read / self.bytes_per_s + products / rates.float_products_per_s
        return seconds + read * self.disk_byte_s

    def rest(self, work: Work) -> float:
        rates = self.kernels
        return (
            work.attention_products / rates.attention_products_per_s
            + work.recurrent_values / rates.recurrent_values_per_s
            + work.state_bytes / self.bytes_per_s
            + work.values / rates.values_per_s
            + work.calls * rates.call_s
        )

    def step(self, vocabulary: int) -> float:
        return self.rest(Work(0, 0, 0, vocabulary, _STEP_CALLS))


class GpuProcessor(NamedTuple):
    """It takes as long as its reading or its arithmetic, whichever is longer."""

    bytes_per_s: float
    products_per_s: float

    @classmethod
    def of(cls, rates: Rates) -> "GpuProcessor":
        assert rates.device_bytes_per_s and rates.device_products_per_s
        reading = rates.decode_kernel_bytes_per_s or _DEVICE_SHARE * rates.device_bytes_per_s
        return cls(reading, rates.device_products_per_s)

    def product(self, stored: Stored, matrices: float, inputs: float, share: float = 1) -> float:
        return self._longer(matrices * stored.entry_bytes, inputs * math.prod(stored.stack.shape))

    def rest(self, work: Work) -> float:
        products = work.attention_products + _RECURRENCE_COST * work.recurrent_values
        return self._longer(work.state_bytes, products) + _LAUNCH_SECONDS

    def step(self, vocabulary: int) -> float:
        return 0

    def _longer(self, read: float, products: float) -> float:
        return max(read / self.bytes_per_s, products / self.products_per_s)


def padded_weights(layout: Layout) -> int:
    return layout.tiles * 16 * layout.groups * 128


def _seconds(rates: tuple[float, ...], tokens: float) -> float:
    """For one unit of weights and so many tokens. `rates` count a unit once for each token."""
    within = float(np.clip(tokens, TOKENS[0], TOKENS[-1]))
    return float(np.interp(within, TOKENS, np.divide(TOKENS, rates))) * tokens / within


def typical_kernels(bytes_per_s: float, products_per_s: float) -> KernelRates:
    """For a host of which only these two are known. The proportions are an AVX2 processor's."""

    def curve(read: float, unpacking: float, multiplying: float) -> Any:
        """For a unit: its bytes, and its work once and for each token, in 2-bit products."""
        return tuple(
            n / max(read / (0.8 * bytes_per_s), (unpacking + n * multiplying) / products_per_s)
            for n in TOKENS
        )

    packed = {
        f"products_per_s_{bits}_bits": curve((bits + 1 / 8) / 8, bits / 3, multiplying)
        for bits, multiplying in zip(BITS, (0.95, 0.95, 1.3, 1.3, 2.5), strict=True)
    }
    return KernelRates(
        **packed,
        scattered_bytes_per_s=curve(1, 5, 5.5),
        whole_bytes_per_s=curve(1, 7.5, 2.8),
        float_products_per_s=products_per_s / 3,
        attention_products_per_s=products_per_s / 2.5,
        recurrent_values_per_s=products_per_s / 13,
        values_per_s=products_per_s / 280,
        call_s=4e-6,
    )
