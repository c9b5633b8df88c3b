"""What a run consists of, the most telling jobs first."""

import dataclasses
import itertools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpu_kit.runner import Job

RECIPES = ("default", "unsplit", "separate")
GATES = ("top:3", "neurons:1", "neurons:2", "all", "none", "skip:3", "impact:3", "umia:3")
# Half of the experts at 4 bits take about the memory of all the bases at 2.
BASELINES = {
    "ktransformers": ("unsplit", "all", "0%"),
    "hybrimoe": ("unsplit", "all", "50%"),
    "apex-c": ("separate", "top:3", "50%"),
    "apex-g": ("separate", "top:3", "50%"),
}
# For comparisons: changes to each model's config.json, and its vocabulary for each of its layers.
# With all of that and few layers, the output head would take a large part of every system's time.
COMPARED: dict[str, tuple[dict[str, int], int]] = {
    "qwen3-235b": ({}, 151936 // 94),
    "deepseek-v3": ({"first_k_dense_replace": 0, "n_routed_experts": 64}, 129280 // 61),
}
# Models that between them have every mechanism: the layers that take, and changes that save room.
FAMILIES: dict[str, tuple[int, dict[str, int]]] = {
    "deepseek-v4-flash": (4, {"n_routed_experts": 16}),
    "glm-5.3-flash": (4, {"n_routed_experts": 16}),
    "glm-5.2": (4, {"n_routed_experts": 16}),
    "qwen3.8-flash-next": (4, {"num_experts": 16, "ngram_vocab_size_base": 1000}),
    "qwen3.5-35b": (4, {"num_experts": 16}),
    "gemma-4-26b": (6, {"num_experts": 16}),
    "gpt-oss-20b": (2, {"num_local_experts": 8}),
}
STORE_BYTES_PER_LAYER = 9 * 10**9  # In all the stores, rounded up.


@dataclasses.dataclass(frozen=True)
class Scale:
    device: str
    layers: int
    changes: dict[str, dict[str, int]]  # To each model's config.json.
    widths: dict[str, tuple[int, int]]  # Of each model, and of its experts.
    families: tuple[str, ...]  # Of `FAMILIES`.
    prompt_tokens: int
    long_prompt: int
    decoded_tokens: int
    repeats: int
    rounds: int  # Of a comparison.
    kernel_bytes: int  # Of the weights that a kernel is timed on.
    kernel_calls: int  # In a round.
    seconds: float  # For the whole run.
    patience: float  # A factor on every job's limit.


FULL = Scale(
    device="gpu",
    layers=4,
    changes={},
    widths={"qwen3-235b": (4096, 1536), "deepseek-v3": (7168, 2048)},
    families=tuple(FAMILIES),
    prompt_tokens=512,
    long_prompt=2048,
    decoded_tokens=256,
    repeats=3,
    rounds=6,
    kernel_bytes=2**30,  # Many times any GPU's L2 cache.
    kernel_calls=20,
    seconds=480,
    patience=1,
)
_SMALL = {
    "vocab_size": 512,
    "hidden_size": 128,
    "num_attention_heads": 2,
    "moe_intermediate_size": 64,
}
REHEARSAL = Scale(
    device="cpu",
    layers=2,
    changes={
        "qwen3-235b": _SMALL | {"num_key_value_heads": 1, "head_dim": 32, "num_experts": 16},
        "deepseek-v3": _SMALL | {"q_lora_rank": 64, "kv_lora_rank": 64, "n_routed_experts": 16},
        "qwen3.5-35b": _SMALL | {"shared_expert_intermediate_size": 64, "head_dim": 32},
    },
    widths={"qwen3-235b": (128, 64), "deepseek-v3": (64, 32)},
    families=("qwen3.5-35b",),
    prompt_tokens=512,  # As many as the adaptive gates are fitted on.
    long_prompt=64,
    decoded_tokens=16,
    repeats=1,
    rounds=2,
    kernel_bytes=2**16,
    kernel_calls=2,
    seconds=1800,
    patience=3,
)


@dataclasses.dataclass(frozen=True)
class Plan:
    scale: Scale
    python: Sequence[str | Path]  # The command that starts it.
    work: Path
    out: Path

    @property
    def site(self) -> Path:
        return self.work / "site"

    def preparation(self, wheels: Sequence[Path]) -> list[Job]:
        pip = [*self.python, "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile"]
        install = [*pip, "--no-cache-dir", "--target", self.site, *wheels]
        return [
            Job("install", install, 60 * self.scale.patience),
            self._job("software", 60, "software", "install"),
            self._job("list of checks", 60, "list_checks", "install", device=self.scale.device),
        ]

    def untimed(self, checks: Sequence[str]) -> list[Job]:
        """These share the machine."""
        device, few = self.scale.device, max(1, self.scale.layers // 2)
        jobs = [self._synthesize("default", "qwen3-235b", "default", self.scale.layers, {})]
        name = "agreement with the cpu backend"
        jobs.append(self._job(name, 120, "agreement", "store default", **self._system()))
        jobs += [self._job(f"check {x}", 90, "check", check=x, device=device) for x in checks]
        for model in self.scale.families:
            layers, changes = FAMILIES[model]
            changes = changes | {"vocab_size": 4096}
            jobs.append(self._synthesize(model, model, "default", layers, changes))
            system = self._system(model, device_memory="50%")
            jobs.append(self._job(f"family {model}", 150, "agreement", f"store {model}", **system))
        for (model, (changes, vocabulary)), recipe in itertools.product(COMPARED.items(), RECIPES):
            changes = changes | {"vocab_size": few * vocabulary}
            jobs.append(self._synthesize(f"{model} {recipe}", model, recipe, few, changes))
        return jobs

    def timed(self, checks_passed: bool) -> list[Job]:
        """Each of these needs the machine to itself."""
        scale = self.scale
        first, *others = (self._rates(f"gate {gate}", gate) for gate in GATES)
        kernel = self._job(
            "decode kernel",
            60,
            "decode_kernel",
            device=scale.device,
            widths=scale.widths,
            least_bytes=scale.kernel_bytes,
            calls=scale.kernel_calls,
            rounds=scale.rounds,
        )
        hardware = self._job(
            "hardware",
            90,
            "hardware",
            device=scale.device,
            widths=scale.widths["deepseek-v3"],
            output=str(self.out / "hardware.toml") if checks_passed else None,
        )
        baselines = map(self._against_baselines, COMPARED)
        half = [
            self._rates(f"half of the base held, {gate}", gate, device_memory="50%")
            for gate in ("top:3", "impact:3")
        ]
        long = scale.long_prompt
        streamed = self._rates("a streamed prompt", "top:3", tokens=2 * long, long_prompt=long)
        # Unless it is told otherwise, XLA launches kernels one by one while a profiler runs.
        flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_enable_command_buffers_during_profiling"
        graphs = dataclasses.replace(
            self._trace("trace with graphs", "trace-graphs.tar.gz"),
            environment={"XLA_FLAGS": flags.strip()},
        )
        trace = self._trace("trace", "trace.tar.gz")
        return [first, trace, kernel, hardware, *baselines, *others, streamed, *half, graphs]

    def _synthesize(
        self, store: str, model: str, recipe: str, layers: int, changes: dict[str, int]
    ) -> Job:
        command = [*self.python, "-m", "moejax", "synthesize", model, "--recipe", recipe]
        command += ["--layers", str(layers), "-o", self.work / store]
        changes = changes | self.scale.changes.get(model, {})
        command += [f"--set={key}={value}" for key, value in changes.items()]
        return Job(f"store {store}", command, 200 * self.scale.patience)

    def _rates(self, name: str, gate: str, tokens: int = 0, **hybrid: Any) -> Job:
        return self._job(
            name,
            75,
            "rates",
            "store default",
            system=self._system(**hybrid) | {"gate": gate},
            prompt_tokens=tokens or self.scale.prompt_tokens,
            decoded_tokens=self.scale.decoded_tokens,
            repeats=self.scale.repeats,
        )

    def _against_baselines(self, model: str) -> Job:
        baselines = {
            name: self._system(f"{model} {recipe}", baseline=name, device_memory=share)
            | {"gate": gate}
            for name, (recipe, gate, share) in BASELINES.items()
        }
        return self._job(
            f"baselines {model}",
            120,
            "against_baselines",
            *(f"store {model} {recipe}" for recipe in RECIPES),
            system=self._system(f"{model} default") | {"gate": GATES[0]},
            baselines=baselines,
            prompt_tokens=self.scale.prompt_tokens,
            decoded_tokens=self.scale.decoded_tokens // 2,
            rounds=self.scale.rounds,
        )

    def _trace(self, name: str, file: str) -> Job:
        arguments = self._system() | {"gate": GATES[0], "output": str(self.out / file)}
        return self._job(name, 60, "trace", "store default", **arguments)

    def _system(self, store: str = "default", **hybrid: Any) -> dict[str, Any]:
        # The deadline is short, so that a silent host is an error within the job's limit.
        settings = {"device": self.scale.device, "device_memory": "100%", "deadline": 20}
        return {"store": str(self.work / store), "hybrid": settings | hybrid}

    def _job(self, name: str, timeout: float, function: str, *needs: str, **arguments: Any) -> Job:
        command = [*self.python, "-m", "gpu_kit.jobs", self.site, function, json.dumps(arguments)]
        return Job(name, command, timeout * self.scale.patience, needs)
