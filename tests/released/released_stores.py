"""Where the release's files are, and how a store's results are read and compared."""

import json
import math
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np

import moejax

RELEASE = "f390609"
FIXTURES = Path(__file__).parent / RELEASE
DECODE_FROM = 10  # So that gates see both phases.

# Tolerances are for a token's logits: the norm of their change, over their norm. The stores have
# at most 16 products between an embedding and a logit, whose errors add as independent ones do.
_GROWTH = math.sqrt(16)
# `reference` may add a product's float32 terms, at most 256, in any order.
FLOAT32 = _GROWTH * 256 * 2.0**-24
# The others round each product's input to int8. A last bit of a cosine or an exponential, which
# differs between CPUs and XLA's levels, can flip one rounding, and that flips more. At worst two
# runs then round independently (√2). The largest of 128 Gaussian values is about 2.8 deviations, a
# step is 1/127 of that, and the error of rounding is 1/√12 steps. This makes 3.6%.
INT8 = _GROWTH * math.sqrt(2) * 2.8 / 127 / math.sqrt(12)


def read(name):
    return json.loads((FIXTURES / name).read_text())


def copy(name, destination):
    """Tests work on copies, so that no version can alter or migrate the committed files."""
    return shutil.copytree(FIXTURES / name, destination / name)


def load(folder, backend):
    """With the kernels that every CPU has."""
    with mock.patch.dict(os.environ, MOEJAX_ISA="portable"):
        return moejax.load(folder, backend, threads=1)


def results(model, ids, gate):
    routing = model.routing(ids, gate, decode_from=DECODE_FROM)
    logits = model.logits(ids, gate, decode_from=DECODE_FROM)
    return {"logits": logits, "experts": routing.experts, "actions": routing.actions}


def distance(actual, expected):
    """Of the token whose logits differ most."""
    assert actual.shape == expected.shape
    return np.max(np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1))
