"""Resident memory over repeated requests, and against the length of the context. Linux only."""

import argparse
import re
from pathlib import Path

import numpy as np

import moejax
from moejax.models.batch import CHUNKS


def resident_megabytes() -> float:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--tokens", type=int, default=10000, help="to generate, 250 a request")
    options = parser.parse_args()
    model = moejax.load(options.store)
    for request in range(options.tokens // 250 + 1):
        model.generate(
            "Tell a story.", max_tokens=250, ignore_stop=True, temperature=1, seed=request
        )
        if request % 10 == 0:
            print(f"{request * 250:6} more tokens: {resident_megabytes():6.0f} MB", flush=True)

    # Only a context's last chunk runs. It reads the whole cache, and needs the most scratch memory.
    ids = np.arange(CHUNKS[-1]) % model.architecture.vocabulary
    for length in (4096, 8192, 16384, 32768):
        cache = model.new_cache(1, length)
        _, cache = model.prefill(cache.replace(lengths=cache.lengths + length - len(ids)), [ids])
        print(f"{length:6} of context:  {resident_megabytes():6.0f} MB", flush=True)
        del cache


if __name__ == "__main__":
    main()
