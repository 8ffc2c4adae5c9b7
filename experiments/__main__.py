"""Run the experiments that have no stored result, then write the docs' tables and figures."""

import importlib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from fewshot_jax import terminal
from fewshot_jax.cli import process
from fewshot_jax.errors import FewshotError

EXPERIMENTS = (
    "mnist_recipes",
    "fashion",
    "mcr_classes",
    "mcr_paper",
    "mcr_samples",
    "mcr_width",
    "mcr_tsne",
    "mcr_spectrum",
    "few_rows",
    "omniglot_recipes",
    "omniglot_losses",
    "shipped",
    "headline",
    "baselines",
    "koch_start",
    "koch_replication",
    "koch_heads",
    "koch_layerwise",
    "koch_sizes",
)


@dataclass(frozen=True)
class Flags:
    """Run the experiments that have no stored result, then write the docs' tables and figures."""

    only: str = "*"
    """Run only the missing results whose names match this pattern; "" runs none."""
    scale: Literal["small", "full"] = "small"
    """Of the `koch` experiments. `full` is the exact recipe, and wants a GPU."""
    smoke: bool = False
    """Run everything at toy size, into runs/smoke, and leave the docs alone."""


def main() -> None:
    flags = tyro.cli(Flags, prog="make experiments")
    process.configure()
    from experiments.lab import Lab
    from experiments.publish import publish

    lab = Lab(flags.scale, flags.smoke, flags.only)
    for name in EXPERIMENTS:
        outputs = importlib.import_module(f"experiments.{name}").build(lab)
        publish(outputs, Path("runs/smoke") if flags.smoke else None)


if __name__ == "__main__":
    try:
        main()
    except (FewshotError, KeyboardInterrupt) as stop:
        terminal.note(stop)
        sys.exit(1)
