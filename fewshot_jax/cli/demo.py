"""`fewshot demo`"""

import os
from dataclasses import dataclass
from pathlib import Path

from fewshot_jax._runtime import terminal
from fewshot_jax.cli import eval_oneshot, train
from fewshot_jax.cli.console import parse


@dataclass(frozen=True)
class Demo:
    """Train MCR and run one-shot trials on scikit-learn's digits, and leave images to try."""

    out: Path | None = None
    """A folder for it all; by default the images go here, and the two runs under runs/."""


def _leave_images(top: Path) -> None:
    from fewshot_jax.data import samples

    for files in (samples.examples, samples.photos, samples.pile, samples.new):
        if os.path.lexists(folder := top / files.__name__):
            terminal.note(f"{folder} exists, and is left as it is.")
            continue
        for name, image in files():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            image.save(folder / name)


def run_demo(arguments: list[str]) -> None:
    out = parse(Demo, "demo", arguments).out

    def flags(command: str) -> list[str]:
        return ["--dataset", "digits", *(["--out", str(out / command)] if out else [])]

    train.run_train_mcr([*flags("train-mcr"), "--loss", "hscore", "--steps", "150"])
    eval_oneshot.run_eval_oneshot(flags("eval-oneshot"))
    _leave_images(top := out or Path())
    terminal.note(
        f"Next: fewshot enroll {top / 'examples'} --out signs.gallery; then "
        f"fewshot predict signs.gallery {top / 'new/drawings'}\n"
        f"Or: fewshot sort {top / 'pile'} --examples {top / 'examples'} --out sorted"
    )
