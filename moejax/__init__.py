"""Run Mixture-of-Experts models whose experts do not fit on the GPU."""

import importlib
from typing import Any

# Names load on first use, so that `moejax --help` does not wait for JAX.
_MODULES = {
    "errors": ["HostError", "InputError"],
    "evaluation.balance": ["replay"],
    "calibration.calibrate": ["calibrate"],
    "calibration.distill": ["distill"],
    "calibration.fitting": ["fit"],
    "calibration.sweeping": ["sweep"],
    "calibration.gate_training": ["train_gate"],
    "hardware.planning": ["plan"],
    "evaluation.quality": ["evaluate"],
    "calibration.sensitivity": ["Sensitivity"],
    "models.batch": ["Batch"],
    "models.learned": ["Learned"],
    "backends.hybrid.settings": ["Hybrid"],
    "calibration.conversion": ["convert"],
    "loading": ["load"],
    "model": ["Model"],
    "store.random_store": ["synthesize"],
    "umia.base": ["BASE", "DECODE", "PREFILL", "REFINE", "SKIP", "Candidates", "Gate"],
    "umia.gates": ["Averaged", "Impact", "Neurons", "Paced", "Threshold", "Top"],
    "umia.modulators": ["Spatial", "Temporal"],
    "vexpert.cost": ["CostModel"],
    "vexpert.eplb": ["rebalance_experts"],
    "vexpert.placement": ["Placement"],
}
__all__ = sorted(name for names in _MODULES.values() for name in names)


def __getattr__(name: str) -> Any:
    if name == "distributed":
        return importlib.import_module("moejax.distributed")
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"moejax.{module}"), name)
    raise AttributeError(f"module 'moejax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
