"""`fewshot demo`"""

from dataclasses import dataclass
from pathlib import Path

from fewshot_jax.cli.commands import eval_oneshot, train_mcr
from fewshot_jax.cli.parsing import parse


@dataclass(frozen=True)
class Demo:
    """Train MCR on scikit-learn's digits, then run one-shot trials on them."""

    out: Path | None = None
    """A folder for the two runs; by default they go under runs/."""


def run(arguments: list[str]) -> None:
    out = parse(Demo, "demo", arguments).out
    for name, command in (("train-mcr", train_mcr), ("eval-oneshot", eval_oneshot)):
        folder = ["--out", str(out / name)] if out else []
        command.run(["--dataset", "digits", *folder])
