"""The levels of each format, fitted to Gaussian weights by experiments/train_codebooks.py."""

import dataclasses
import functools
from importlib import resources

import numpy as np
import pydantic
from jaxtyping import Float

from moejax.resplit.formats import Format, Plane


@dataclasses.dataclass(frozen=True)
class Codebook:
    """One or two planes that are rounded together.

    They form one matrix, unless `residual_step` is set: then the first is a base, and the second a
    residual whose scales are `residual_step` times the base's.
    """

    half_bits: tuple[int, ...]
    levels: tuple[tuple[tuple[int, ...], ...], ...]  # [plane][column % 2][window], signed
    spread: float  # A group's scale starts at max(rms / spread, peak / reach),
    reach: float
    scale_step: float  # and further attempts lie this far apart, relatively.
    residual_step: float | None = None
    base_weight: float = 0.0  # μ: how much the base's own error counts beside the sum's.

    @property
    def formats(self) -> tuple[Format, ...]:
        """The format of the one matrix, or of the base and the residual."""
        planes = list(range(len(self.half_bits)))
        matrices = [planes] if self.residual_step is None else [[0], [1]]
        return tuple(self._format(matrix) for matrix in matrices)

    @property
    def scaled_levels(self) -> Float[np.ndarray, "planes 2 16"]:
        """Every plane's levels in units of the first's scale."""
        levels = np.array(self.levels, np.float32)
        levels[1:] *= self.residual_step or 1.0
        return levels

    def _format(self, indices: list[int]) -> Format:
        planes, zero = [], 0
        for index in indices:
            levels = np.array(self.levels[index])
            even, odd = (levels - levels.min()).tolist()
            planes.append(Plane(self.half_bits[index], (tuple(even), tuple(odd))))
            zero -= int(levels.min())
        return Format(tuple(planes), zero)


CODEBOOKS = pydantic.TypeAdapter(dict[str, Codebook])


@functools.cache
def codebooks() -> dict[str, Codebook]:
    """The shipped codebooks by their bits without scales: "4" is one matrix, "2+2" a split one."""
    return CODEBOOKS.validate_json(
        (resources.files("moejax.configs") / "codebooks.json").read_bytes()
    )


def distinct_formats() -> dict[str, Format]:
    """One format of each set of plane rates, which is all that a decoder's code depends on."""
    return {name: book.formats[0] for name, book in codebooks().items() if "+" not in name}
