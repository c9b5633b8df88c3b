"""A single reply on a mesh, where the host plans between steps and so no jitted loop can run."""

from collections.abc import Collection, Iterator

import numpy as np

from moejax.engine.generation import Context, Step
from moejax.engine.offline import ListRun
from moejax.engine.requests import Request
from moejax.engine.sampling import Sampling


class ParallelContext(Context):
    """It keeps nothing from one reply to the next."""

    def generate(
        self, prompt: np.ndarray, max_tokens: int, sampling: Sampling, stops: Collection[int]
    ) -> Iterator[Step]:
        request = Request(prompt, self.gate, max_tokens, sampling, stops)
        for _, update in ListRun(self._engine, [request]):
            assert update.token is not None and update.refined is not None
            yield update.token, update.refined
