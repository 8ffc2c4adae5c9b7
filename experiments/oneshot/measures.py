"""What the experiments measure on a finished one-shot run, beyond its validation accuracy."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from fewshot_jax.data import splits
from fewshot_jax.data.sources import open_source
from fewshot_jax.embedding.model import Model
from fewshot_jax.embedding.model_file import load_model
from fewshot_jax.evaluation import trials, verification
from fewshot_jax.evaluation.embeddings import by_protocol, evaluate
from fewshot_jax.recipes.eval_oneshot import evaluate_oneshot
from fewshot_jax.recipes.settings import Evaluation
from fewshot_jax.training.runs import Run
from fewshot_jax.training.settings import RunOptions

_TRIALS = 20_000


def official(model: Model) -> dict[str, float]:
    runs = open_source("omniglot").load("runs", model.preprocessing)
    return trials.outcome(
        model.compare, model.embed_prepared(runs.images), trials.official(runs)
    ).summary


def on_test_alphabets(folder: Path) -> dict[str, Any]:
    return of_model(load_model(folder))


def of_model(model: Model) -> dict[str, Any]:
    eval20 = open_source("omniglot").load("evaluation", model.preprocessing)
    in_runs, embeddings = (
        splits.omniglot_splits(eval20)["eval10"],
        model.embed_prepared(eval20.images),
    )
    eval10, embeddings10 = eval20.only(in_runs), embeddings[in_runs[eval20.labels]]
    found = {"official": official(model)}
    cells = {"eval20 {}": (embeddings, eval20, 20, 1), "eval10 {}": (embeddings10, eval10, 20, 1)}
    for ways, shots in ((5, 1), (5, 5), (20, 5)):
        cells[f"eval10 {{}} {ways}-way {shots}-shot"] = embeddings10, eval10, ways, shots
    for name, cell in cells.items():
        outcomes = by_protocol(model.compare, *cell, _TRIALS)
        found |= {name.format(protocol): each.summary for protocol, each in outcomes.items()}
    assert model.calibration
    given = (model.compare, embeddings10, eval10, model.calibration)
    return found | {
        "verification": verification.verification(*given, "within-alphabet", _TRIALS, 0)["accuracy"]
    }


def also_on_digits(folder: Path) -> dict[str, Any]:
    model = load_model(folder)
    digits = open_source("mnist").load("test", model.preprocessing)
    embeddings = model.embed_prepared(digits.images)
    return on_test_alphabets(folder) | {
        "mnist": evaluate(
            embeddings, digits.labels, ways=10, episodes=_TRIALS // 10, compare=model.compare
        ).summary,
        "official, one view": official(replace(model, views=1)),
    }


def evaluation(model: Model, dataset: str | Path = "omniglot") -> dict[str, Any]:
    """The results of `eval-oneshot`."""
    with tempfile.TemporaryDirectory() as folder:
        options = RunOptions(Path(folder), report=False)
        results = evaluate_oneshot(model, open_source(dataset), Evaluation(), options)
    for protocol in (*results["verification"].values(), *results["open_set"].values()):
        del protocol["roc"]
    return {key: value for key, value in results.items() if key not in ("data", "folder")}


def everything(folder: Path) -> dict[str, Any]:
    return on_test_alphabets(folder) | {
        "evaluation": evaluation(load_model(folder)),
        "metrics": Run(folder, {}, RunOptions()).metrics(),
    }
