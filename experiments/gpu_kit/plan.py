"""What a run consists of, the most telling jobs first."""

import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpu_kit.runner import Job

RECIPES = ("default", "unsplit", "separate")
GATES = ("top:3", "all", "none", "skip:3", "impact:3", "umia:3")
# Half of the experts at 4 bits take about the memory of all the bases at 2.
BASELINES = {
    "ktransformers": ("unsplit", "all", "0%"),
    "hybrimoe": ("unsplit", "all", "50%"),
    "apex-c": ("separate", "top:3", "50%"),
    "apex-g": ("separate", "top:3", "50%"),
}
STORE_BYTES_PER_LAYER = 5 * 10**9  # In all three recipes, rounded up.


@dataclasses.dataclass(frozen=True)
class Scale:
    device: str
    layers: int
    changes: dict[str, int]  # To Qwen3-235B's config.json.
    prompt_tokens: int
    long_prompt: int
    decoded_tokens: int
    repeats: int
    doctor_widths: tuple[int, int]
    seconds: float  # For the whole run.
    patience: float  # A factor on every job's limit.


FULL = Scale(
    device="gpu",
    layers=4,
    changes={},
    prompt_tokens=512,
    long_prompt=2048,
    decoded_tokens=256,
    repeats=3,
    doctor_widths=(7168, 2048),
    seconds=480,
    patience=1,
)
REHEARSAL = Scale(
    device="cpu",
    layers=2,
    changes={
        "vocab_size": 512,
        "hidden_size": 128,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "num_experts": 16,
        "moe_intermediate_size": 64,
    },
    prompt_tokens=32,
    long_prompt=64,
    decoded_tokens=16,
    repeats=1,
    doctor_widths=(64, 32),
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
        device = self.scale.device
        jobs = [self._synthesize(recipe) for recipe in RECIPES]
        jobs += [self._job(f"check {x}", 90, "check", check=x, device=device) for x in checks]
        return [*jobs, self._on_model("agreement with the cpu backend", 120, "agreement")]

    def timed(self, checks_passed: bool) -> list[Job]:
        """Each of these needs the machine to itself."""
        first, *others = (self._rates(f"gate {gate}", gate) for gate in GATES)
        baselines = [
            self._rates(f"baseline {name}", gate, recipe, baseline=name, device_memory=share)
            for name, (recipe, gate, share) in BASELINES.items()
        ]
        hardware = self._job(
            "hardware",
            90,
            "hardware",
            device=self.scale.device,
            widths=self.scale.doctor_widths,
            output=str(self.out / "hardware.toml") if checks_passed else None,
        )
        half = [
            self._rates(f"half of the base held, {gate}", gate, device_memory="50%")
            for gate in ("top:3", "impact:3")
        ]
        long = self.scale.long_prompt
        streamed = self._rates("a streamed prompt", "top:3", tokens=2 * long, long_prompt=long)
        # Unless it is told otherwise, XLA launches kernels one by one while a profiler runs.
        flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_enable_command_buffers_during_profiling"
        graphs = dataclasses.replace(
            self._trace("trace with graphs", "trace-graphs.tar.gz"),
            environment={"XLA_FLAGS": flags.strip()},
        )
        trace = self._trace("trace", "trace.tar.gz")
        return [first, trace, *others, *baselines, hardware, streamed, *half, graphs]

    def _synthesize(self, recipe: str) -> Job:
        command = [*self.python, "-m", "moejax", "synthesize", "qwen3-235b", "--recipe", recipe]
        command += ["--layers", str(self.scale.layers), "-o", self.work / recipe]
        command += [f"--set={key}={value}" for key, value in self.scale.changes.items()]
        return Job(f"store {recipe}", command, 200 * self.scale.patience)

    def _rates(
        self, name: str, gate: str, recipe: str = "default", tokens: int = 0, **hybrid: Any
    ) -> Job:
        return self._on_model(
            name,
            75,
            "rates",
            recipe,
            hybrid,
            gate=gate,
            prompt_tokens=tokens or self.scale.prompt_tokens,
            decoded_tokens=self.scale.decoded_tokens,
            repeats=self.scale.repeats,
        )

    def _trace(self, name: str, file: str) -> Job:
        return self._on_model(name, 60, "trace", gate=GATES[0], output=str(self.out / file))

    def _on_model(
        self,
        name: str,
        timeout: float,
        function: str,
        recipe: str = "default",
        hybrid: dict[str, Any] | None = None,
        **arguments: Any,
    ) -> Job:
        # The deadline is short, so that a silent host is an error within the job's limit.
        settings = {"device": self.scale.device, "device_memory": "100%", "deadline": 20}
        arguments |= {"store": str(self.work / recipe), "hybrid": settings | (hybrid or {})}
        return self._job(name, timeout, function, f"store {recipe}", **arguments)

    def _job(
        self, name: str, timeout: float, function: str, needs: str | None = None, **arguments: Any
    ) -> Job:
        command = [*self.python, "-m", "gpu_kit.jobs", self.site, function, json.dumps(arguments)]
        return Job(name, command, timeout * self.scale.patience, needs)
