"""Placements for SGLang's `--init-expert-location`."""

import json
from pathlib import Path

import numpy as np

from moejax.files import replacing
from moejax.vexpert.placement import MAX_SIZE, Topology, require_whole
from moejax.vexpert.policies import Load, static_table


def write_placement(path: Path, load: Load, topology: Topology, dense_layers: int = 0) -> int:
    """Writes resident experts for a load, and returns `--ep-num-redundant-experts`.

    SGLang has no slots that layers share, and divides an expert's tokens evenly, so this is EPLB's
    placement. It wants a row for each leading dense layer too, and refuses any other key.
    """
    require_whole("dense layers", dense_layers, 0, MAX_SIZE)
    table = static_table(np.pad(load, [(dense_layers, 0), (0, 0)]), topology)
    with replacing(path) as file:
        rows = table.reshape(len(table), -1).tolist()
        file.write(json.dumps({"physical_to_logical_map": rows}).encode())
    return table[0].size - topology.experts
