"""`fewshot eval-oneshot`"""

from dataclasses import dataclass
from pathlib import Path

from fewshot_jax._runtime import terminal
from fewshot_jax.cli.console import parse, print_tables
from fewshot_jax.recipes.settings import Evaluation
from fewshot_jax.reporting import tables
from fewshot_jax.training.settings import RunOptions


@dataclass(frozen=True)
class EvalOneshot:
    """Measure a one-shot encoder."""

    sampling: Evaluation
    model: Path | None = None
    """A model file, a run's folder or a hub id; by default the shipped encoder, or the backbone."""
    dataset: str = "omniglot"
    """omniglot, mnist, digits, tfds:NAME, a folder with a subfolder a class, or an .npz."""
    out: Path | None = None
    """The run's folder; by default a new one under runs/."""
    report: bool = True
    """Write report.html."""


def run_eval_oneshot(arguments: list[str]) -> None:
    given = parse(EvalOneshot, "eval-oneshot", arguments)
    from fewshot_jax.data.sources import open_source
    from fewshot_jax.embedding.model_file import load_encoder
    from fewshot_jax.embedding.pretrained import DEFAULT
    from fewshot_jax.recipes.eval_oneshot import evaluate_oneshot

    named = load_encoder(given.model) if given.model else None
    source, options = open_source(given.dataset), RunOptions(given.out, report=given.report)
    photographs = source.kind == "photo"
    model = named or load_encoder(DEFAULT if photographs else None)
    results = evaluate_oneshot(model, source, given.sampling, options)
    print_tables(tables.oneshot_tables(results))
    terminal.note(f"Results are in {results['folder']}")
