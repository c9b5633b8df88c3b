"""Generates for many prompts on a mesh. All processes see the same tokens, and decide alike."""

import collections
import dataclasses
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from moejax.distributed.job import require_agreement
from moejax.errors import InputError
from moejax.files import digest
from moejax.models.batch import Batch
from moejax.runtime.engine import capacity_for
from moejax.runtime.generation import Context, Step
from moejax.runtime.parallel.engine import ParallelEngine, gate_digest
from moejax.runtime.sampling import Sampling
from moejax.umia.base import DECODE, PREFILL, Gate

SEQUENCES = 8  # That run at once on one device.


@dataclasses.dataclass
class _Request:
    index: int
    ids: list[int]
    prompt_length: int
    end: int
    fed: int = 0


def generate_together(
    engine: ParallelEngine,
    prompts: Sequence[np.ndarray],
    limits: Sequence[int],
    gate: Gate,
    sampling: Sampling,
    stops: Collection[int],
) -> Iterator[tuple[int, Step, bool]]:
    """Yields a prompt's index, its next token, and whether that is its last."""
    require_agreement(
        {
            "prompts": digest([each.tolist() for each in prompts], list(limits), sorted(stops)),
            "sampling": repr(sampling),
            "gate": gate_digest(gate),
        }
    )
    devices = engine.mesh.size
    waiting = collections.deque(
        _Request(index, ids.tolist(), len(ids), len(ids) + limit)
        for index, (ids, limit) in enumerate(zip(prompts, limits, strict=True))
    )
    each = min(SEQUENCES, capacity_for(-(-len(prompts) // devices), 1))
    running: list[_Request | None] = [None] * (each * devices)
    cache = engine.new_cache(len(running), capacity_for(max(r.end for r in waiting), 256))
    while waiting or any(running):
        running = [request or (waiting.popleft() if waiting else None) for request in running]
        batch, most = _next_batch(running, devices, engine.chunks[:2])
        tokens, cache, routing = engine.sample_step(cache, batch, gate, sampling.arrays(), most)
        refined = np.sum(routing.refined, axis=-1)[:, batch.outputs]
        for place, request in enumerate(running):
            if request is None or request.fed < len(request.ids):
                continue
            if (token := int(tokens[place])) < 0:
                raise InputError("the model's logits are not finite: its weights may be damaged")
            request.ids.append(token)
            if last := token in stops or len(request.ids) == request.end:
                running[place] = None
            yield request.index, (token, refined[:, place]), last


def _next_batch(
    running: list[_Request | None], devices: int, chunks: tuple[int, ...]
) -> tuple[Batch, int]:
    """Takes every decoding request's token, and as much of the prompts as a chunk has room for."""
    places = [(place, request) for place, request in enumerate(running) if request]
    wanted = np.bincount([p % devices for p, _ in places], [len(r.ids) - r.fed for _, r in places])
    sizes = (len(running) // devices, *chunks)
    most = next((size for size in sizes if size >= wanted.max()), sizes[-1])
    fields = np.zeros((4, devices, most), np.int32)
    fields[1] = -1
    used, outputs = [0] * devices, np.zeros(len(running), np.int32)
    for place, request in sorted(places, key=lambda each: len(each[1].ids) - each[1].fed):
        device = place % devices
        count = min(len(request.ids) - request.fed, most - used[device])
        positions = request.fed + np.arange(count)
        phases = np.where(positions < request.prompt_length, PREFILL, DECODE)
        ids = request.ids[request.fed : request.fed + count]
        fields[:, device, used[device] : used[device] + count] = (
            ids,
            [place] * count,
            positions,
            phases,
        )
        request.fed, used[device] = request.fed + count, used[device] + count
        outputs[place] = device * most + used[device] - 1
    return Batch(*fields.reshape(4, -1), outputs), most  # type: ignore[call-arg]


class ParallelContext(Context):
    """It keeps nothing from one reply to the next."""

    _engine: ParallelEngine

    def generate(
        self, prompt: np.ndarray, max_tokens: int, sampling: Sampling, stops: Collection[int]
    ) -> Iterator[Step]:
        steps = generate_together(self._engine, [prompt], [max_tokens], self._gate, sampling, stops)
        return (step for _, step, _ in steps)
