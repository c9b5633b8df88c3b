"""A server's latencies and rates at several concurrencies, in turns with `bench`'s decode loop.

Each concurrency gets a new server, so that no prompt is found in the cache. Options that this
script does not know go to `moejax serve`.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import http.client
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np

import moejax
from moejax.evaluation.speed import Workload, seconds
from moejax.text.prompt_files import read_prompts

BENCH_TOKENS = 128
ROUND = 5  # Prompts for each client, between two runs of the decode loop.


class Reply(NamedTuple):
    sent: float
    arrivals: list[float]  # Of its tokens.


@contextlib.contextmanager
def server(arguments: list[str]) -> Iterator[str]:
    command = [sys.executable, "-m", "moejax", "serve", "--port", "0", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = ""
            for line in process.stderr or ():
                if line.startswith("Serving"):
                    break
            else:
                raise SystemExit(line)
            yield urlsplit(line.split()[-1]).netloc
        finally:
            process.terminate()


def ask(address: str, fields: dict[str, Any], prompt: Any) -> Reply:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    body, sent = json.dumps(fields | {"messages": messages, "stream": True}), time.perf_counter()
    with contextlib.closing(http.client.HTTPConnection(address)) as connection:
        connection.request("POST", "/v1/chat/completions", body)
        lines = [(line, time.perf_counter()) for line in connection.getresponse()]
    if failures := [line for line, _ in lines if b'{"error"' in line]:
        raise SystemExit(failures[0].decode())
    return Reply(sent, [arrived for line, arrived in lines if line.startswith(b"data: {")])


def decode_rate(replies: list[Reply], concurrency: int) -> float:
    """Tokens a second in all, over the times when every client is in the middle of a reply."""
    starts, ends = (np.sort([reply.arrivals[end] for reply in replies]) for end in (0, -1))
    # Each gap between two tokens of a reply, if it lies wholly within such a time.
    gaps = np.concatenate([np.stack([r.arrivals[:-1], r.arrivals[1:]], 1) for r in replies])
    begun, ended = starts.searchsorted(gaps[:, 0], "right"), ends.searchsorted(gaps[:, 1])
    return concurrency / np.diff(gaps[begun - ended == concurrency]).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("prompts", type=Path, help="as for `moejax generate --prompts`")
    parser.add_argument("--gate")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--every", type=int, default=1, help="take every n-th prompt")
    parser.add_argument("--tokens", type=int, default=128, help="the longest reply")
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--top-p", type=float, default=0.9)
    parser.add_argument("--first-target", type=float, default=5.0, help="seconds")
    parser.add_argument("--token-target", type=float, default=0.1, help="seconds")
    options, others = parser.parse_known_args()
    prompts = read_prompts(options.prompts)[:: options.every]
    fields = {"gate": options.gate, "max_tokens": options.tokens, "seed": 0}
    fields |= {"temperature": options.temperature, "top_p": options.top_p}
    workload = Workload(moejax.load(options.store), options.gate)

    def bench() -> float:
        return BENCH_TOKENS / seconds(workload.decode(BENCH_TOKENS))

    bench()
    for concurrency in options.concurrency:
        replies, rates, benches, busy = [], [], [], 0.0
        with (
            server([options.store, *others]) as address,
            concurrent.futures.ThreadPoolExecutor(concurrency) as clients,
        ):
            benches.append(bench())
            for first in range(0, len(prompts), ROUND * concurrency):
                some, started = prompts[first : first + ROUND * concurrency], time.perf_counter()
                heard = list(clients.map(functools.partial(ask, address, fields), some))
                busy += time.perf_counter() - started
                replies += heard
                rates.append(decode_rate(heard, min(concurrency, len(some))))
                benches.append(bench())
        ratios = np.array(rates) / np.convolve(benches, [0.5, 0.5], "valid")
        to_first = np.array([reply.arrivals[0] - reply.sent for reply in replies])
        per_token = np.array([np.ptp(r.arrivals) / max(1, len(r.arrivals) - 1) for r in replies])
        within = (to_first <= options.first_target) & (per_token <= options.token_target)
        result = {
            "concurrency": concurrency,
            "requests": len(replies),
            "first_token_s_p50_p99": np.percentile(to_first, [50, 99]).round(2).tolist(),
            "per_token_ms_p50_p99": np.percentile(1e3 * per_token, [50, 99]).round(1).tolist(),
            "within_targets": round(within.mean(), 3),
            "decode_tokens_per_s": round(statistics.median(rates), 1),
            "bench_tokens_per_s": round(statistics.median(benches), 1),
            "ratio_median_least_most": np.percentile(ratios, [50, 0, 100]).round(2).tolist(),
            "tokens_per_s_with_prefill": round(sum(len(r.arrivals) for r in replies) / busy, 1),
        }
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
