"""The time per token that a running server gives under each gate, to one client and to several.

Start it with `moejax serve STORE`, and leave it otherwise idle.
"""

import argparse
import concurrent.futures
import functools
import json
import urllib.request

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

TOPICS = ["the Hanseatic League", "sourdough bread", "index funds", "vaccines", "hash tables"]


def counters(url: str) -> np.ndarray:
    """The replies' seconds per token, their number, the experts refined, and the tokens decoded."""
    with urllib.request.urlopen(f"{url}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = (each for family in families for each in family.samples)
    found = {s.name: s.value for s in samples if s.labels.get("phase", "decode") == "decode"}
    names = [f"time_per_output_token_seconds_{part}" for part in ("sum", "count")]
    names += ["experts_refined_total", "computed_tokens_total"]
    return np.array([found[f"moejax_{name}"] for name in names])


def ask(url: str, gate: str, tokens: int, client: int) -> None:
    prompt = f"An essay on {TOPICS[client % len(TOPICS)]}\n\n"
    body = {
        "prompt": prompt,
        "gate": gate,
        "max_tokens": tokens,
        "ignore_eos": True,
        "seed": client,
    }
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as response:
        response.read()


def ask_together(url: str, gate: str, tokens: int, clients: int) -> None:
    with concurrent.futures.ThreadPoolExecutor(clients) as pool:
        list(pool.map(functools.partial(ask, url, gate, tokens), range(clients)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="such as http://127.0.0.1:8000")
    parser.add_argument("--gates", nargs="+", default=["neurons:2", "latency:20"])
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--tokens", type=int, default=256)
    options = parser.parse_args()
    for gate in options.gates:
        for clients in options.clients:
            ask_together(options.url, gate, 8, clients)  # These wait for the compiler.
            before = counters(options.url)
            ask_together(options.url, gate, options.tokens, clients)
            seconds, replies, refined, tokens = counters(options.url) - before
            print(
                f"{gate}, {clients} at once: {1e3 * seconds / replies:.1f} ms a token, refining"
                f" {refined / tokens:.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
