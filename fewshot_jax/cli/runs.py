"""What the commands that fill a run's folder share."""

import argparse
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from fewshot_jax import recipes
from fewshot_jax._runtime import terminal
from fewshot_jax.cli import process
from fewshot_jax.cli.parsing import parse
from fewshot_jax.cli.process import Cluster
from fewshot_jax.reporting import tables
from fewshot_jax.training.settings import RunOptions


@dataclass(frozen=True, kw_only=True)
class Training:
    dataset: str
    """mnist, digits, omniglot[-small1|-small2], tfds:NAME, an .npz, or a folder of classes."""
    kind: Literal["ink", "photo"] | None = None
    """What the images are; by default judged from a sample. It changes other defaults."""
    run: RunOptions
    cluster: Cluster


def show(results: Any, build: Callable[[Any], list[tables.Table]]) -> None:
    if results:
        for table in build(results):
            table.print()
        terminal.note(f"Results are in {results['folder']}")


def training(
    kind: Any, command: str, named: Mapping[str, Any], dataset: str, arguments: list[str]
) -> tuple[Any, Any, RunOptions]:
    """The recipe, data and options. Flags override the defaults that recipe and data set."""
    early = argparse.ArgumentParser(f"fewshot {command}", add_help=False, allow_abbrev=False)
    early.add_argument("--recipe", choices=named, default="fast")
    name = early.parse_known_args(arguments)[0].recipe
    default = kind(
        recipe=name, training=named[name], dataset=dataset, run=RunOptions(), cluster=Cluster()
    )
    given = parse(kind, command, arguments, default=default)
    process.join(given.cluster)

    from fewshot_jax.data.sources import open_source
    from fewshot_jax.recipes.stages import initial_model

    source = open_source(given.dataset, given.kind)
    init = initial_model(given.training.init) if given.training.init else None
    fitted = recipes.adapted(named[name], source, init)
    if fitted != named[name]:
        given = parse(kind, command, arguments, default=replace(default, training=fitted))
    return given.training, source, given.run
