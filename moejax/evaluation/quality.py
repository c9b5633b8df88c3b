"""How close a model's predictions are to the original's, by llama.cpp's protocol.

The text is cut into windows that run independently, and only each window's second half is scored,
so that every scored token has some context.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from moejax.engine.feeding import run_sequence
from moejax.errors import InputError
from moejax.files import cache_folder, digest, replacing
from moejax.model import GateLike, Model, TokenIds
from moejax.progress import Progress, quietly
from moejax.text.corpus import WINDOW
from moejax.umia.base import Gate

Phase = Literal["prefill", "decode", "both"]
_BLOCK = 32  # Neighbouring tokens' errors are correlated, so standard errors come from blocks.


@dataclasses.dataclass(frozen=True)
class Quality:
    kl: float  # Mean KL from the reference to the model, in nats.
    kl_error: float  # Its standard error.
    perplexity: float
    reference_perplexity: float
    top1: float  # How often both rank the same token first.
    mean_refined: float  # For each token and layer.
    host_bytes_per_token: float  # Of residual and high down, read to refine one token.
    divergences: Float[np.ndarray, "windows positions"] = dataclasses.field(repr=False)

    def minus(self, other: "Quality") -> tuple[float, float]:
        """The difference in KL on the same text, and its paired standard error."""
        if self.divergences.shape != other.divergences.shape:
            raise InputError("only results on the same windows can be paired")
        return self.kl - other.kl, standard_error(self.divergences - other.divergences)

    def summary(self) -> dict[str, float]:
        fields = {name: value for name, value in vars(self).items() if name != "divergences"}
        return fields | {"positions": self.divergences.size}


def decode_start(size: int) -> int:
    """Calibration treats a window's last tokens as teacher-forced decode: 100 of 512."""
    return size - max(1, size * 100 // WINDOW)


def evaluate(
    model: Model,
    text: str | TokenIds,
    *,
    reference: Model,
    gate: GateLike = None,
    phase: Phase = "prefill",
    windows: int = 4,
    window_size: int = 512,
    progress: Progress = quietly,
) -> Quality:
    """Scores the first `windows` windows of a text against `reference` with every expert refined.

    With `phase="decode"` the gate sees each second half as teacher-forced decode steps, and with
    `"both"` only a window's last fifth, as in `fit` and `calibrate`.
    The reference's results are kept in the cache, so further gates cost only the model's time.
    """
    check_phase(phase)
    check_comparable(model, reference)
    cases = [(model.gate(gate), phase)]
    cut = model.windows(text, windows, min(window_size, reference.architecture.context))
    return score_gates(model, reference, cut, cases, progress)[0]


def score_gates(
    model: Model,
    reference: Model,
    cut: Int[np.ndarray, "windows size"],
    cases: Sequence[tuple[Gate, Phase]],
    progress: Progress,
    task: str = "Evaluating",
) -> list[Quality]:
    """The reference's logits for a window are computed once, for all gates."""
    half, total = cut.shape[1] // 2, len(cut) * len(cases)
    starts = {"prefill": None, "decode": half, "both": decode_start(cut.shape[1])}
    scores = np.zeros((len(cases), 5, len(cut), cut.shape[1] - half - 1))
    for row, ids in enumerate(cut):
        progress(task, row * len(cases), total)
        expected = reference.executor.logits(reference_states(reference, ids)[half:-1])
        for number, (gate, phase) in enumerate(cases):
            progress(task, row * len(cases) + number, total)
            hidden, routing = run_sequence(model.executor, ids, gate, starts[phase])
            actual = model.executor.logits(hidden[half:-1], split=True)  # As generation has them.
            scores[number, :4, row] = compare(expected, actual, ids[half + 1 :])
            scores[number, 4, row] = routing.amounts[:, half:-1].sum(axis=(0, 2), dtype=float)
        if not np.isfinite(scores[:, 0, row]).all():
            raise InputError("the logits are not finite: a model's weights may be damaged")
    progress(task, total, total)
    return [
        Quality(
            kl=float(divergences.mean()),
            kl_error=standard_error(divergences),
            perplexity=float(np.exp(surprise.mean())),
            reference_perplexity=float(np.exp(reference_surprise.mean())),
            top1=float(agree.mean()),
            mean_refined=float(refined.mean()) / len(model.architecture.sparse_layers),
            host_bytes_per_token=float(refined.mean()) * model.params.pool.refinement_bytes,
            divergences=divergences,
        )
        for divergences, surprise, reference_surprise, agree, refined in scores
    ]


def check_phase(phase: str) -> None:
    if phase not in get_args(Phase):
        raise InputError(f"phase must be prefill, decode or both, not {phase!r}")


def check_comparable(model: Model, reference: Model) -> None:
    ours, theirs = model.architecture.vocabulary, reference.architecture.vocabulary
    if ours != theirs:
        raise InputError(
            f"the reference is another model: its vocabulary has {theirs} tokens, not {ours}"
        )


def reference_states(reference: Model, ids: Int[np.ndarray, " T"]) -> Float[np.ndarray, "T D"]:
    """The reference's final hidden states, which are far smaller to keep than its logits."""
    key = digest("states, version 1", reference.identity, reference.executor.backend, ids.tolist())
    path = cache_folder() / "references" / f"{key}.npy"
    with contextlib.suppress(OSError, ValueError, EOFError):
        return np.load(path)
    hidden, _ = run_sequence(reference.executor, ids, reference.gate("all"))
    with contextlib.suppress(OSError):  # Without a writable cache the next call is only slower.
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            np.save(file, hidden)
    return hidden


@jax.jit
def compare(
    expected: Float[Array, "T V"], actual: Float[Array, "T V"], targets: Int[Array, " T"]
) -> Float[Array, "4 T"]:
    """KL, the model's and the reference's surprise at the targets, and top-1 agreement."""
    log_p, log_q = jax.nn.log_softmax(expected), jax.nn.log_softmax(actual)
    at_targets = jnp.arange(len(targets)), targets
    divergence = jnp.sum(jnp.exp(log_p) * (log_p - log_q), axis=-1)
    agree = (expected.argmax(axis=-1) == actual.argmax(axis=-1)).astype(jnp.float32)
    return jnp.stack([divergence, -log_q[at_targets], -log_p[at_targets], agree])


def standard_error(values: np.ndarray) -> float:
    """Of the mean of a figure for each token."""
    blocks = np.array_split(values.ravel(), max(min(values.size, 8), values.size // _BLOCK))
    means = [block.mean() for block in blocks]
    return float(np.std(means) / np.sqrt(max(1, len(means) - 1)))
