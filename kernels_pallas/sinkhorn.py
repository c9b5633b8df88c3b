"""The weights of several residual streams, with all rounds of their balancing in one launch."""

import functools
import math

from jaxtyping import Array, Float

from kernels_pallas.threads import WARP, Launch, Memory, Runner, Thread, Value, ceil_div, floats

_WARPS = 4

Matrix = list[list[Value]]


def stream_weights(
    run: Runner, logits: Float[Array, "T n*(n+2)"], rounds: int, epsilon: float
) -> Float[Array, "T n*(n+2)"]:
    """A thread takes a token. The twin is moejax.models.sinkhorn."""
    tokens, width = logits.shape
    count = math.isqrt(width + 1) - 1

    def turned(matrix: Matrix) -> Matrix:
        """With its rows normalised, and then transposed."""
        inverses = [1 / (sum(row) + epsilon) for row in matrix]
        return [[row[j] * i for row, i in zip(matrix, inverses, strict=True)] for j in range(count)]

    def kernel(thread: Thread, logits: Memory, weights: Memory) -> None:
        xp, token = thread.xp, thread.program[0] * thread.threads + thread.index
        own = logits.load((xp.minimum(token, tokens - 1), 0), width)
        read, write, *rows = (own[first : first + count] for first in range(0, width, count))

        def softmax(row: list[Value]) -> list[Value]:
            peak = functools.reduce(xp.maximum, row)
            terms = [xp.exp(x - peak) for x in row]
            inverse = 1 / sum(terms)
            return [term * inverse + epsilon for term in terms]

        matrix = turned([list(column) for column in zip(*map(softmax, rows), strict=True)])
        matrix = thread.loop(1, rounds, lambda _, each: turned(turned(each)), matrix)
        made = [1 / (1 + xp.exp(-x)) + epsilon for x in read] + [
            2 / (1 + xp.exp(-x)) for x in write
        ]
        weights.store((token, 0), made + [x for row in matrix for x in row], token < tokens)

    grid = (ceil_div(tokens, _WARPS * WARP),)
    return run(Launch("stream_weights", kernel, grid, _WARPS, [floats(tokens, width)]), logits)[0]
