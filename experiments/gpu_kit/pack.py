"""Writes dist/gpu-kit: moejax's wheel, the wheels that a bare GPU machine lacks, and the runner."""

import platform
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
ROOT = SOURCES.parents[1]
MAX_BYTES = 40 * 2**20
MACHINE_PYTHON = "3.12"
MACHINE_GLIBC = 39  # The minor version.
# What the machine has of moejax's dependencies. Any other travels, with all that it needs.
PRESENT = {
    "filelock",
    "flax",
    "huggingface-hub",
    "jax",
    "jaxlib",
    "jaxtyping",
    "jinja2",
    "ml-dtypes",
    "numpy",
    "optax",
    "orbax-checkpoint",
    "rich",
    "safetensors",
    "scipy",
    "tensorstore",
    "tokenizers",
    "transformers",
    "typer",
}


def carried() -> list[str]:
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = [re.split(r"[^\w.-]", each)[0].lower().replace("_", "-") for each in dependencies]
    return [each for each, name in zip(dependencies, names, strict=True) if name not in PRESENT]


def pip(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def pack(kit: Path) -> None:
    pip("wheel", "--no-deps", "--wheel-dir", kit / "wheels", ROOT)
    download = ["download", "--only-binary=:all:", *carried(), "--dest"]
    processor = platform.machine()  # That for which moejax's own wheel was just compiled.
    libraries = ["2014", *(f"_2_{minor}" for minor in range(17, MACHINE_GLIBC + 1))]
    platforms = [f"--platform=manylinux{each}_{processor}" for each in libraries]
    pip(*download, kit / "wheels" / MACHINE_PYTHON, "--python-version", MACHINE_PYTHON, *platforms)
    if (own := "{}.{}".format(*sys.version_info)) != MACHINE_PYTHON:  # For rehearsals.
        pip(*download, kit / "wheels" / own)
    unneeded = shutil.ignore_patterns("__pycache__", "pack.py", "run")
    shutil.copytree(SOURCES, kit / "gpu_kit", ignore=unneeded)
    described = ""
    if shutil.which("git"):
        command = ["git", "describe", "--always", "--dirty"]
        described = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    (kit / "commit.txt").write_text(described or "unknown\n")
    size = sum(path.stat().st_size for path in kit.rglob("*"))
    if size > MAX_BYTES:
        sys.exit(f"error: the kit takes {size / 2**20:.1f} MiB, more than {MAX_BYTES >> 20}")
    shutil.copy(SOURCES / "run", kit)  # Last, so that an unfinished kit cannot be run.
    print(f"{kit}: {size / 2**20:.1f} MiB")


if __name__ == "__main__":
    shutil.rmtree(folder := ROOT / "dist" / "gpu-kit", ignore_errors=True)
    pack(folder)
