"""`eval-oneshot`: every trial protocol for one model, with each image embedded once."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fewshot_jax import episodic
from fewshot_jax._runtime import backend, terminal
from fewshot_jax.data import splits
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.data.settings import Preprocessing
from fewshot_jax.data.sources import Source
from fewshot_jax.embedding.model import Model
from fewshot_jax.errors import FewshotError
from fewshot_jax.evaluation import trials, verification
from fewshot_jax.evaluation.calibration import DEFAULT_FALSE_ACCEPT_RATE
from fewshot_jax.evaluation.embeddings import by_protocol
from fewshot_jax.open_set import measuring
from fewshot_jax.open_set.rule import ModelTraits
from fewshot_jax.recipes.results import write
from fewshot_jax.recipes.settings import Evaluation
from fewshot_jax.reporting import sections, tables
from fewshot_jax.reporting.page import Section
from fewshot_jax.training.runs import open_run
from fewshot_jax.training.settings import RunOptions

_STANDARD_WAYS = (2, 5, 6, 10, 15, 16, 20)
_MAX_IMAGES = 20_000
_MAX_RAW_SIDE = {"ink": 105, "photo": 48}
_GALLERIES = 40


class _Embedded(NamedTuple):
    """The same rows twice: as raw pixels, for the baseline and the pictures, and as embeddings."""

    raw: Dataset
    embeddings: np.ndarray

    def only(self, classes: np.ndarray) -> _Embedded:
        return _Embedded(self.raw.only(classes), self.embeddings[classes[self.raw.labels]])

    @property
    def pixels(self) -> np.ndarray:
        return np.asarray(self.raw.images).reshape(len(self.raw), -1)


def _without_trained_classes(model: Model, source: Source, data: Dataset) -> tuple[np.ndarray, str]:
    """A mask of the classes to test on, and a clause on any that the model trained on."""
    present, seen = data.counts > 0, np.isin(data.class_names, model.class_names)
    # Equal numbers, unlike equal names, mean the same class only within one data set.
    is_another_set = model.training.get("dataset") != Path(source.name).name
    if not seen.any() or (model.has_numbered_classes and is_another_set):
        return present, ""
    if np.count_nonzero(present & ~seen) >= 2:
        return present & ~seen, f"; {seen.sum()} classes that the model trained on are left out"
    return present, (
        f"; not a one-shot test, if these are the {seen.sum()} classes that trained the model"
    )


def _load(model: Model, source: Source, split: str, least: int = 2) -> tuple[Dataset, Dataset, str]:
    """The images prepared for the model, the same ones raw, and a sentence on which they are."""
    raw_side = min(max(source.side, 4), _MAX_RAW_SIDE[source.kind])
    for_model = model.preprocessing.updated(white=source.white or model.preprocessing.white)
    prepared = source.load(split, for_model, stream=True)
    raw = source.load(split, Preprocessing(raw_side, source.channels), stream=True)
    wanted, clause = _without_trained_classes(model, source, raw)
    if np.count_nonzero(wanted) < 2:
        raise FewshotError(f"{source.name} has one class; trials need at least 2.")
    small = wanted & (raw.distinct().counts < least)
    if small.any() and np.count_nonzero(wanted & ~small) >= 2:
        wanted = wanted & ~small
        clause += f"; {small.sum()} classes of fewer than {least} images are left out"
    most = max(_MAX_IMAGES, least * int(wanted.sum()))
    prepared, raw = (splits.at_most(data.only(wanted), most) for data in (prepared, raw))
    return prepared, raw, f"{len(raw):,} images of {len(raw.class_names)} classes{clause}"


def _embed(model: Model, prepared: Dataset, raw: Dataset) -> _Embedded:
    embeddings = model.embed_prepared(prepared.images, progress=True)
    if not isinstance(embeddings, np.ndarray):
        raise FewshotError(f"{model.name} has several outputs, and trials need one embedding.")
    return _Embedded(raw.in_memory(), embeddings.reshape(len(raw), -1))


def _unknowns(model: Model, part: _Embedded, spec: Evaluation, ways: int) -> dict[str, Any]:
    results: dict[str, Any] = {"verification": {}, "open_set": {}}
    for protocol in trials.protocols(part.raw):
        given = (model.compare, part.embeddings, part.raw, model.calibration, protocol)
        within = protocol == "within-alphabet"
        available = trials.most_ways(part.raw) if within else len(part.raw.class_names)
        enrolled = min(ways, available // 2)
        results["verification"][protocol] = verification.verification(
            *given, spec.trials, spec.seed
        )
        pools = list(part.raw.alphabet_classes.values()) if within else [np.arange(available)]
        galleries = measuring.draw(part.raw, pools, enrolled, 1, _GALLERIES, spec.seed)
        x, traits, answers = part.embeddings, ModelTraits.of(model), []
        for trial in galleries:
            rule = measuring.fitted(x, None, trial.examples, trial.classes, traits)
            answers.append(measuring.answered(rule, x, trial, DEFAULT_FALSE_ACCEPT_RATE))
        found = measuring.summary(answers)
        results["open_set"][protocol] = {"enrolled": enrolled, **found}
    return results


def evaluate_oneshot(
    model: Model, source: Source, spec: Evaluation, options: RunOptions
) -> dict[str, Any]:
    """Run every protocol that the data allows, and fill the run's folder. Returns the results."""
    if spec.views and spec.views != model.views:
        if model.head != "cosine":
            raise FewshotError(f"--views needs a cosine head, which {model.name} lacks.")
        model = replace(model, views=spec.views)
    split = next(
        name for name in ("evaluation", "test", "validation", "train") if name in source.splits
    )
    prepared, raw, description = _load(model, source, split, spec.shots + spec.queries)
    runs = _load(model, source, "runs")[:2] if source.is_omniglot else None
    ways = spec.ways or min(_STANDARD_WAYS[-1], trials.most_ways(raw))

    for protocol in trials.protocols(raw):  # Refuse too few classes before embedding anything.
        trials.draw(raw, protocol, ways, spec.shots, 1, 0, queries=spec.queries)
    head = getattr(episodic, spec.head) if spec.head else None

    def outcomes_of(part: _Embedded, ways: int, pixels: bool = False) -> dict[str, trials.Outcome]:
        compare, x = (
            (trials.pixel_distance, part.pixels) if pixels else (model.compare, part.embeddings)
        )
        sizes = ways, spec.shots, spec.trials_at(ways), spec.seed, spec.queries, spec.imbalance
        return by_protocol(compare, x, part.raw, *sizes, None if pixels else head)

    standard = (n for n in _STANDARD_WAYS if n <= trials.most_ways(raw))
    config = {"command": "eval-oneshot", "dataset": source.name, "model": model.name, **spec.flat()}
    with open_run(config, options) as run:
        terminal.note(f"{source.name}: {description}. Running on {backend.description()}.")
        whole = _embed(model, prepared, raw)
        parts, open_set_split = {"all": whole}, "all"
        if source.is_omniglot:
            parts = {name: whole.only(mask) for name, mask in splits.omniglot_splits(raw).items()}
            open_set_split = "eval10"
        outcomes = {name: outcomes_of(part, ways) for name, part in parts.items()}
        by_ways = {}
        for n in sorted({*standard, ways}):
            ours = [*outcomes.values()][-1] if n == ways else outcomes_of(whole, n)
            by_ways[str(n)] = {
                protocol: {"model": ours[protocol].summary, "pixels": each.summary}
                for protocol, each in outcomes_of(whole, n, pixels=True).items()
            }
        results: dict[str, Any] = {
            "dataset": source.name,
            "data": f"{description}. Model: {model.name}",
            "ways": ways,
            "shots": spec.shots,
            "queries": spec.queries,
            "head": spec.head,
            "views": model.views,
            "splits": {
                name: {protocol: outcome.summary for protocol, outcome in cells.items()}
                for name, cells in outcomes.items()
            },
            "by_ways": by_ways,
            "open_set_split": open_set_split,
            **_unknowns(model, parts[open_set_split], spec, ways),
        }
        shown = {
            name: (parts[open_set_split].raw, each)
            for name, each in outcomes[open_set_split].items()
        }
        if runs:
            fixed = _embed(model, *runs)
            episodes = trials.official(fixed.raw)
            official = trials.outcome(model.compare, fixed.embeddings, episodes, head)
            baseline = trials.outcome(trials.pixel_distance, fixed.pixels, episodes)
            results["official"] = {"model": official.summary, "pixels": baseline.summary}
            shown["official runs"] = fixed.raw, official

        def report() -> list[Section]:
            name, (data, hardest) = next(iter(shown.items()))
            return [
                *tables.oneshot_tables(results),
                *sections.oneshot_plots(results),
                *(sections.trial(name, data, *outcome) for name, (data, outcome) in shown.items()),
                *sections.oneshot_mistakes(f"{name}, {open_set_split}", data, *hardest),
            ]

        return write(run, results, report)
