"""What `generate` writes for a file of prompts, and for a job of several processes."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from moejax.cli.common import is_first_process, report
from moejax.cli.loading import Loader
from moejax.errors import InputError, OptionError
from moejax.evaluation.trace_files import write_trace
from moejax.evaluation.traces import Trace
from moejax.model import Model
from moejax.text.reply import Reply


def check_options(
    prompt: str | None, prompts: Path | None, output: Path | None, trace: Path | None, load: Loader
) -> None:
    if (prompt is None) == (prompts is None):
        raise InputError("give either PROMPT or --prompts FILE")
    if prompts and load.starts_processes and prompts.exists() and not prompts.is_file():
        raise InputError(f"every process reads {prompts}, so it must be a regular file")
    if output and not prompts:
        raise InputError("--output is for --prompts")
    if trace and not load.has_mesh:
        raise InputError("--trace is for --processes; `moejax trace` records a text's routing")
    if trace and prompts and trace.resolve() in (prompts.resolve(), output and output.resolve()):
        raise InputError(f"--trace would overwrite {trace}")
    if output and output.exists() and output.stat().st_size:
        raise InputError(f"{output} exists; name a new file")


@contextlib.contextmanager
def naming_lines(path: Path, lines: Sequence[int]) -> Iterator[None]:
    """Adds its place in the file to the refusal of one prompt."""
    try:
        yield
    except OptionError as error:
        if error.index is None:
            raise
        raise InputError(f"{path}, line {lines[error.index]}: {error}") from None


def fields(reply: Reply) -> dict[str, Any]:
    return {
        "text": reply.text,
        "reasoning": reply.reasoning,
        "answer": reply.answer,
        "token_ids": reply.token_ids,
        "finish_reason": reply.finish_reason,
        "mean_refined": reply.mean_refined,
        "drafted_tokens": reply.drafted_tokens,
        "accepted_tokens": reply.accepted_tokens,
    }


def answer_all(
    model: Model, finished: Iterator[tuple[int, Reply]], output: Path | None, as_json: bool
) -> None:
    """Each reply is a line of JSON as soon as it ends, so a failure loses none that had."""
    rows, reports = [], is_first_process()
    with (output if output and reports else Path(os.devnull)).open("w", encoding="utf-8") as file:
        for index, reply in finished:
            rows.append({"index": index} | fields(reply))
            print(line := json.dumps(rows[-1]), file=file, flush=True)
            if reports and not (output or as_json):
                print(line, flush=True)
    if reports and as_json:
        report({"replies": sorted(rows, key=lambda r: r["index"])} | model.describe(), True)


def from_processes(load: Loader, stdin: bytes, gathers: bool, output: Path | None) -> int:
    """If one JSON object of all replies is owed and the job fails, it has those that ended."""
    if not gathers:
        return load.run_in_processes(stdin=stdin)
    with tempfile.TemporaryDirectory() as folder:
        output = output or Path(folder, "replies.jsonl")
        status = load.run_in_processes("--output", output)
        if status and output.exists():
            lines = output.read_text(encoding="utf-8").split("\n")[:-1]
            report({"replies": [json.loads(line) for line in lines], "finished": False}, True)
    return status


@contextlib.contextmanager
def tracing(model: Any, path: Path | None) -> Iterator[None]:
    """Writes each step's counts, which `balance` replays, and the loads that were measured."""
    if path is None or not is_first_process():
        yield
        return
    model.executor.placements.history = []
    history = model.executor.placements.history
    yield
    counts, loads = map(np.stack, zip(*history, strict=True))
    write_trace(path, Trace(counts=counts), device_tokens=loads)
