"""Fits formats' levels to Gaussian weights, and writes them to configs/codebooks.json.

Lloyd's method with the real encoder: round, refit the levels by least squares, repeat. The result
depends strongly on the start, so many starts race and the best go on. Takes a few minutes.
"""

import argparse
import json
from pathlib import Path

import jax
import numpy as np

from host_ffi import Host, round_weights
from moejax.resplit.codebooks import CODEBOOKS, Codebook, codebooks
from moejax.resplit.formats import windows

WHOLE = {
    "1.5": (3,),
    "2": (4,),
    "2.5": (5,),
    "3": (6,),
    "3.5": (4, 3),
    "4": (4, 4),
    "4.5": (4, 5),
    "5": (4, 6),
    "5.5": (5, 6),
    "6": (4, 8),
}
SPLIT = {"1.5+2": (3, 4), "1.5+2.5": (3, 5), "2+2": (4, 4), "2+2.5": (4, 5), "2+3": (4, 6)}
BASE_WEIGHT = 0.15
# Starts that remain, samples, and rounds of Lloyd's method, at each stage of the race.
STAGES = [(512, 2**14, 16), (48, 2**16, 30), (6, 2**18, 40)]
OUTPUT = Path(__file__).parents[1] / "configs" / "codebooks.json"

host = Host.choose()
windows_of = jax.jit(windows)


class Fit:
    """Lloyd's method for one format. Levels are in standard deviations of a group."""

    def __init__(self, half_bits: tuple[int, ...], base_weight: float) -> None:
        self.half_bits, self.base_weight = half_bits, base_weight
        self.generator = np.random.default_rng(half_bits)
        self.scale_step = 0.04 if sum(half_bits) < 8 else 0.025

    def samples(self, count: int) -> np.ndarray:
        weights = self.generator.standard_normal((count // 128, 128), np.float32)
        return weights / np.sqrt(np.mean(weights**2, axis=1, keepdims=True))

    def round(
        self, levels: np.ndarray, weights: np.ndarray, attempts: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns each plane's choices among the flattened levels, and each weight's scale."""
        codes, scales = round_weights(
            host,
            weights,
            self.half_bits,
            levels,
            feedback=None,
            attempts=attempts,
            base_weight=self.base_weight,
            spread=1.0,
            reach=1e9,
            scale_step=self.scale_step,
        )
        entries = [
            np.asarray(windows_of(plane)).reshape(-1, 128) + np.arange(128) % 2 * 16 + index * 32
            for index, plane in enumerate(codes)
        ]
        return np.reshape(entries, (len(codes), -1)), scales.astype(np.float32).repeat(128)

    def errors(self, levels: np.ndarray, weights: np.ndarray, attempts: int = 1) -> np.ndarray:
        """Mean squared error of the first plane alone, and of the sum."""
        entries, scales = self.round(levels, weights, attempts)
        rounded = levels.ravel()[entries].cumsum(axis=0)[[0, -1]] * scales
        return np.mean((weights.ravel() - rounded) ** 2, axis=1)

    def loss(self, levels: np.ndarray, weights: np.ndarray) -> float:
        return float(self.errors(levels, weights) @ [self.base_weight, 1.0])

    def refit(self, levels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        entries, scales = self.round(levels, weights)
        targets, size = weights.ravel() / scales, levels.size
        # Levels that no weight chose stay where they are.
        normal, right = 1e-3 * np.eye(size), 1e-3 * levels.ravel()
        for planes, weight in [(entries, 1.0), (entries[:1], self.base_weight)]:
            for one in planes:
                right = right + weight * np.bincount(one, targets, size)
                for other in planes:
                    pairs = np.bincount(one * size + other, minlength=size * size)
                    normal += weight * pairs.reshape(size, size)
        fitted = np.linalg.solve(normal, right).reshape(levels.shape)
        # Lloyd's steps are short when levels are dense, so overshoot.
        return levels + 1.7 * (fitted - levels)

    def start(self) -> np.ndarray:
        """Random levels; the plane with more bits is the coarse one unless there is a base."""
        planes = []
        order = np.argsort([0 if self.base_weight else -(bits == 8) for bits in self.half_bits])
        deviation = 1.0
        for plane in order:
            bits = self.half_bits[plane] / 2
            grid = np.linspace(-1, 1, 16)
            grid = np.sinh(1.2 * grid) / np.sinh(1.2) * deviation * (1.35 + 0.35 * bits)
            even = self.generator.permutation(grid)
            planes.append([even, even if bits % 1 == 0 else self.generator.permutation(grid)])
            deviation *= 2**-bits * self.generator.uniform(0.9, 1.4)
        return np.array(planes)[np.argsort(order)]

    def race(self) -> np.ndarray:
        runners = [self.start() for _ in range(STAGES[0][0])]
        for count, samples, rounds in STAGES:
            weights, runners = self.samples(samples), runners[:count]
            for _ in range(rounds):
                runners = [self.refit(levels, weights) for levels in runners]
            runners.sort(key=lambda levels: self.loss(levels, weights))
        return runners[0]

    def to_integers(self, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The best integer levels within the kernels' range, and each plane's unit."""
        weights = self.samples(2**17)
        spans = np.ptp(levels, axis=(1, 2))
        shared = len(levels) == 2 and not self.base_weight
        finest = np.full(2, spans.sum() / 127) if shared else spans / 31
        candidates = []
        for _ in range(150):
            units = finest * self.generator.uniform(1, 1.15, 1 if shared else len(levels))
            integers = np.rint(levels / units[:, None, None])
            spans = np.ptp(integers, axis=(1, 2))
            if spans.sum() <= 127 if shared else spans.max() <= 31:
                candidates.append((integers, units))
        return min(candidates, key=lambda c: self.loss(c[0] * c[1][:, None, None], weights))


def train(name: str, half_bits: tuple[int, ...], base_weight: float) -> Codebook:
    fit = Fit(half_bits, base_weight)
    integers, units = fit.to_integers(fit.race())
    levels, weights = integers * units[:, None, None], fit.samples(2**19)
    for attempts in (1, 4):
        base, whole = -10 * np.log10(fit.errors(levels, weights, attempts))
        alone = f", base alone {base:.2f} dB" if base_weight else ""
        print(f"{name} bits, {attempts} scales tried: {whole:.2f} dB{alone}", flush=True)
    return Codebook(
        half_bits,
        integers.astype(int).tolist(),
        spread=round(1 / units[0], 4),
        reach=round(1.25 * float(levels.max(axis=(1, 2)).sum()) / units[0], 2),
        scale_step=fit.scale_step,
        residual_step=round(units[1] / units[0], 5) if base_weight else None,
        base_weight=base_weight,
    )


def main() -> None:
    parser, known = argparse.ArgumentParser(description=__doc__), WHOLE | SPLIT
    parser.add_argument("names", nargs="+", choices=known, help="the others stay as they are")
    books = codebooks() | {
        name: train(name, known[name], BASE_WEIGHT * (name in SPLIT))
        for name in parser.parse_args().names
    }
    # Eight bits are plain bytes, scaled to the group's peak.
    high, low = tuple(range(-128, 128, 16)), tuple(range(16))
    books["8"] = Codebook((8, 8), ((high, high), (low, low)), 1e9, 127.0, 0.005)
    plain = CODEBOOKS.dump_python(books, mode="json", exclude_defaults=True, warnings=False)
    lines = [f"{json.dumps(name)}: {json.dumps(book)}" for name, book in plain.items()]
    OUTPUT.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
