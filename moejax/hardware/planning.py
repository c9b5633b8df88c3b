"""Whether a model fits a machine, and about how fast it would run, from its config.json alone."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from host_ffi import default_threads, instruction_sets
from moejax.backends.hybrid.memory import LEAST_CACHE_TOKENS, planned_sequences
from moejax.backends.hybrid.settings import Hybrid
from moejax.errors import InputError
from moejax.files import cache_folder
from moejax.hardware.estimates import Estimate, Estimator
from moejax.hardware.footprint import Footprint, footprint
from moejax.hardware.measure import own_capacity, own_profile_path
from moejax.hardware.processors import typical_kernels
from moejax.models.architecture import Architecture
from moejax.models.shapes import UNLIMITED
from moejax.sizes import free_disk, size
from moejax.store.contents import contents, writing_bytes
from moejax.store.hub import is_hub_id
from moejax.store.manifest import is_store, parse_manifest, read_manifest
from moejax.store.model_config import ModelConfig
from moejax.store.pool import usable_bytes
from moejax.store.recipe_choice import choose_recipe
from moejax.store.shapes import find_model, published_bytes
from moejax.umia.latency import HardwareProfile, KernelRates, Rates, load_hardware

# As measured with AVX2. AVX-512 is taken to double the products.
_CORE_BYTES_PER_S, _CORE_PRODUCTS_PER_S = 16e9, 95e9


@dataclasses.dataclass(frozen=True)
class Plan:
    """docs/large-models.md explains each figure."""

    hardware: str
    fits: bool
    parameters: int
    footprint: Footprint
    download_bytes: int
    conversion_disk_bytes: int
    estimates: dict[str, Estimate]  # By gate. Empty if the model cannot run.
    notes: list[str]

    def summary(self) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for name, value in vars(self).items():
            fields |= value._asdict() if name == "footprint" else {name: value}
        return fields | {"estimates": {g: each._asdict() for g, each in self.estimates.items()}}


def plan(
    model: str | Path,
    hardware: str | Path | None = None,
    *,
    recipe: str | Path | None = None,
    gates: Sequence[str] = (),
    devices: int | None = None,
    device_memory: int | str | None = None,
    cache_tokens: int = LEAST_CACHE_TOKENS,
    depth: int = 0,
    revision: str | None = None,
) -> Plan:
    """`model` is a folder, a store, a config file, a shipped shape's name or a hub id.

    `hardware` is a profile's name or file; the default is this machine. `devices` is by default
    the fewest GPUs that hold the whole base, or else all. With 0, the model runs on `cpu`.
    Decoding is estimated after `depth` tokens of context.
    """
    settings = Hybrid(device_memory=device_memory, cache_tokens=cache_tokens)
    known = None if hardware is None else _profile(hardware)
    capacity = known.capacity if known and known.capacity else own_capacity()
    raw, folder = find_model(model, revision)
    architecture = (config := ModelConfig(raw)).architecture
    if not 0 <= depth < architecture.context:
        raise InputError(
            f"a depth of {depth} is outside the model's context of {architecture.context}"
        )
    read = parse_manifest if is_hub_id(model) else read_manifest  # The hub's files stay there.
    manifest = read(folder) if recipe is None and folder and is_store(folder) else None
    choice = choose_recipe(recipe or "default", config)
    chosen = manifest.origin.recipe if manifest else choice.recipe
    stored = contents(architecture, chosen)
    taken, problem = footprint(architecture, chosen, settings, capacity, devices)
    if hardware is None and taken.gpus:
        problem = _unsupported(taken.gpus) or problem

    obstacles, usable = [], usable_bytes(capacity.memory_bytes)
    if not problem and (fixed := taken.memory_bytes - taken.paged_bytes) > usable:
        problem = f"dense weights and the cache take {size(fixed)}, of {size(usable)} of memory"
    if problem:
        obstacles.append(f"It cannot run: {problem}.")
    elif taken.memory_bytes > usable:
        obstacles.append(
            f"It needs {size(taken.memory_bytes)} of memory and can use {size(usable)}. It will"
            " run, but slowly: the other experts are read from disk as they are needed."
        )
    if folder and manifest:
        download = sum(n for name, n in manifest.files.items() if not (folder / name).exists())
    else:
        download = 0 if folder and any(folder.glob("*.safetensors")) else published_bytes(config)
    writing = 0 if manifest else writing_bytes(stored)
    if hardware is None and download + writing > (free := free_disk(cache_folder())):
        obstacles.append(
            f"Making the store takes {size(download + writing)} of disk, and {size(free)} are free"
            f" in {cache_folder()}."
            + f" With `convert --stream` it takes little more than {size(writing)}."
            * bool(download and writing)
        )

    on_disk = max(taken.memory_bytes - usable, 0) / max(taken.paged_bytes, 1)
    share = taken.base_share if taken.gpus else None
    rates, kernels, about_rates = _rates(known, taken.gpus)
    estimator = Estimator(architecture, stored, rates, kernels, share, on_disk)
    estimates = {gate: estimator.estimate(gate, depth) for gate in gates or estimator.usual_gates}
    notes = _about_state(architecture, settings, taken)
    notes += _about_gpus(taken, usable) if taken.gpus else []
    notes += [] if manifest else choice.notes
    if known and (lacking := [each for each in known.borrowed if not each.startswith("latency")]):
        notes.append(f"The profile lacks {', '.join(lacking)}, so the desktop's figures are used.")
    return Plan(
        "this machine" if hardware is None else str(hardware),
        not obstacles,
        architecture.parameters,
        taken,
        download,
        writing,
        {} if problem else estimates,
        obstacles + notes + [f"Rates are estimates, {about_rates}."] * (not problem),
    )


def _profile(hardware: str | Path) -> HardwareProfile:
    profile = load_hardware(hardware)
    if {"capacity", "rates"}.issubset(profile.borrowed) and not profile.kernels:
        raise InputError(f"{hardware} needs [capacity] or [rates]; `moejax doctor` writes both")
    return profile


def _rates(known: HardwareProfile | None, gpus: int) -> tuple[Rates, KernelRates, str]:
    """A profile's, or else this machine's beside so many GPUs. Also says where they are from.

    Those that are not known are the desktop's, or follow from the others.
    """
    typical, threads, factor = _profile("desktop").rates, default_threads(gpus), 1.0
    assert typical and typical.host_products_per_s
    own = load_hardware(own_profile_path()) if not known and own_profile_path().exists() else None
    if (profile := known or own) and profile.rates and (known or "rates" not in profile.borrowed):
        figures, kernels = profile.rates.model_dump(exclude_none=True), profile.kernels
        source = "from the profile's figures" if known else "from what `moejax doctor` measured"
        if not known and profile.rates.host_products_per_s:  # That was beside one GPU, or none.
            factor = threads / default_threads(bool(profile.rates.device_bytes_per_s))
    else:
        core = _CORE_PRODUCTS_PER_S * (2 if instruction_sets()[0].startswith("avx512") else 1)
        reading = min(threads * _CORE_BYTES_PER_S, typical.host_bytes_per_s)
        figures = {"host_bytes_per_s": reading, "host_products_per_s": threads * core}
        kernels, source = None, "for typical hardware; `moejax doctor` measures this machine's"
    rates = typical.model_copy(update=figures)
    if kernels:
        return rates, kernels.scaled(factor), source
    products = factor * figures.get("host_products_per_s", typical.host_products_per_s)
    return rates, typical_kernels(rates.host_bytes_per_s, products), source


def _about_state(architecture: Architecture, settings: Hybrid, taken: Footprint) -> list[str]:
    notes = []
    if architecture.windows != [UNLIMITED]:
        notes.append(
            f"cache_bytes has room for {planned_sequences(settings)} sequences' sliding windows or"
            " fixed-size state, and for a snapshot of each such state."
        )
    if taken.table_bytes:
        notes.append(
            f"The table of n-grams takes {size(taken.table_bytes)} of disk. A token reads a few of"
            " its rows, so it is not counted in memory_bytes."
        )
    return notes


def _unsupported(gpus: int) -> str | None:
    """Why this machine's first GPUs would be refused, if they would."""
    try:
        Hybrid(device="gpu", devices=gpus).find_devices()
    except InputError as error:
        return str(error)
    return None


def _about_gpus(taken: Footprint, usable: float) -> list[str]:
    notes = [
        "A GPU's key-value cache is counted 1.5 times: it grows by doubling, and for a moment the"
        " old pages are there too."
    ]
    pool = taken.base_bytes + taken.refinement_bytes
    if pool > max(usable, taken.host_bytes):
        notes.append(
            f"All the experts take {size(pool)}, which is more than the host can keep. The"
            f" {size(pool - taken.host_bytes)} that the GPUs hold give up their memory there, and"
            " are not counted in memory_bytes."
        )
    return notes
