"""Run what is missing or stale, then write the docs' tables and figures."""

import importlib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from fewshot_jax._runtime import terminal
from fewshot_jax.cli import process
from fewshot_jax.errors import FewshotError

EXPERIMENTS = (
    "mcr.mnist",
    "mcr.deeper",
    "mcr.fashion",
    "mcr.classes",
    "mcr.paper",
    "mcr.samples",
    "mcr.width",
    "mcr.tsne",
    "mcr.spectrum",
    "mcr.few_rows",
    "pairs.halves",
    "pairs.regression",
    "pairs.unlabelled",
    "oneshot.omniglot",
    "oneshot.distilled",
    "oneshot.losses",
    "oneshot.through_mcr",
    "oneshot.shipped",
    "oneshot.galleries",
    "gallery_rule.left_out",
    "photos.accuracy",
    "photos.training",
    "photos.heads",
    "photos.piles",
    "headline",
    "signs",
    "api",
    "oneshot.baselines",
    "koch.hour",
    "koch.start",
    "koch.replication",
    "koch.heads",
    "koch.layerwise",
    "koch.sizes",
)


@dataclass(frozen=True)
class Flags:
    """Run what is missing or stale, then write the docs' tables and figures."""

    only: str = "*"
    """Check and run only the results whose names match this pattern; "" runs none."""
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
