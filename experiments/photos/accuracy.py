"""Galleries of photographs beside logistic regression, each set with a prior fitted without it."""

import itertools
import os
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from experiments.bench import contenders, peer_photos
from experiments.lab import Lab, Outputs, Record
from experiments.photos import prior, samples
from experiments.photos.prior import Trial
from fewshot_jax import load_model
from fewshot_jax._runtime.arrays import unit_rows
from fewshot_jax.embedding.pretrained import DEFAULT
from fewshot_jax.evaluation.trials import mean_and_interval
from fewshot_jax.open_set.metric import Prior
from fewshot_jax.reporting.tables import Table

SHOTS, GALLERIES = (1, 5), 30
WAYS = {"all": None, "five": 5}
# Backbones are compared on a part of each set, to save time.
_CLASSES, _IMAGES_A_CLASS = 30, 12
# For each variant: the backbone, the side of its input, and the examples' and queries' precisions.
VARIANTS = {
    "small": (DEFAULT, 196, "bfloat16", "bfloat16"),
    "small, at 224 pixels": (DEFAULT, 224, "bfloat16", "bfloat16"),
    "small, int8": (DEFAULT, 196, "int8", "int8"),
    "small, int8 queries of bfloat16 examples": (DEFAULT, 196, "bfloat16", "int8"),
    "small, bfloat16 queries of int8 examples": (DEFAULT, 196, "int8", "bfloat16"),
    "small with registers": ("facebook/dinov2-with-registers-small", 196, "bfloat16", "bfloat16"),
    "base": ("facebook/dinov2-base", 196, "bfloat16", "bfloat16"),
}


def class_tokens(name: str) -> np.ndarray:
    """What the baseline is given: the unit class token of the standard centre crop."""

    def embed() -> samples.Arrays:
        model = load_model(DEFAULT)
        model = replace(model, network=model.network.clone(precision="bfloat16"))
        crops = [peer_photos.centre_crop(file) for file in samples.listing(name).files]
        return {"x": model.embed_prepared(np.stack(crops))}

    return samples.kept(f"{name}-class-tokens", embed)["x"]


def logistic_regression(x: np.ndarray, trial: Trial) -> float:
    from sklearn.linear_model import LogisticRegression

    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of one example a class.
        fitted = LogisticRegression(alpha=0.01, max_iter=1000).fit(x[trial.examples], trial.classes)
    return float(fitted.score(x[trial.queries], trial.truth))


def _beside_the_baseline() -> Record:
    """For each set and size of gallery, each gallery's two accuracies."""
    found: Record = {}
    for name in samples.NAMES:
        embedded, tokens, left_out = (
            samples.embedded(name, crops=True),
            class_tokens(name),
            prior.fitted(name),
        )
        for (title, ways), shots in itertools.product(WAYS.items(), SHOTS):
            found.setdefault(f"{title}, {shots}", {})[name] = [
                [prior.accuracy(embedded, trial, left_out), logistic_regression(tokens, trial)]
                for trial in prior.trials(embedded, ways, shots, GALLERIES * (3 if ways else 1))
            ]
    return found


def _part(name: str) -> np.ndarray:
    """The rows of some images of some classes."""
    _, labels, asked = samples.listing(name)
    classes = np.random.default_rng(0).permutation(np.unique(labels))[:_CLASSES]
    groups = (np.flatnonzero((labels == c) & (asked == a)) for c in classes for a in (False, True))
    return np.concatenate([rows[:_IMAGES_A_CLASS] for rows in groups])


def _on_parts(accuracy_on: Callable[[str], Callable[[Trial], float]]) -> Record:
    """By examples a class, the mean accuracy over the sets in each round of galleries."""
    found = np.zeros((len(SHOTS), GALLERIES))
    for name in samples.NAMES:
        (_, labels, asked), rows, accuracy = samples.listing(name), _part(name), accuracy_on(name)
        part = {"labels": labels[rows], "asked": asked[rows]}
        found += [list(map(accuracy, prior.trials(part, None, k, GALLERIES))) for k in SHOTS]
    return {"accuracy": (found / len(samples.NAMES)).tolist()}


def _embedded_part(name: str, backbone: str, side: int, precision: str) -> np.ndarray:
    def embed() -> samples.Arrays:
        model, files = samples.encoder(backbone, precision), samples.listing(name).files
        model = replace(model, inputs=model.preprocessing.updated(size=side))
        return {"x": model.embed([files[row] for row in _part(name)])}

    return samples.kept(f"{name}-{Path(backbone).name}-{side}-{precision}", embed)["x"]


def _variant(title: str, name: str) -> Callable[[Trial], float]:
    backbone, side, *precisions = VARIANTS[title]
    x, queries = (_embedded_part(name, backbone, side, each) for each in precisions)
    left_out = prior.fitted(name)
    if backbone != DEFAULT:
        own = Prior.of(samples.encoder(backbone))
        assert own
        left_out = own._replace(likenesses=left_out.likenesses, log_weights=left_out.log_weights)
    return partial(prior.accuracy, {"x": x, "queries": queries}, prior=left_out)


def _baseline(name: str) -> Callable[[Trial], float]:
    return partial(logistic_regression, class_tokens(name)[_part(name)])


def _onnx_int8() -> Record:
    """The baseline on ONNX Runtime's dynamic quantisation, run by the Python in FEWSHOT_PEERS."""
    work = partial(contenders.work, os.environ["FEWSHOT_PEERS"], "peer_photos")
    with tempfile.TemporaryDirectory() as scratch:
        work(work="to_onnx", folder=scratch)

        def accuracy_on(name: str) -> Callable[[Trial], float]:
            files, out = (
                [samples.listing(name).files[row] for row in _part(name)],
                f"{scratch}/x.npy",
            )
            work(work="embed", files=files, engine=f"{scratch}/int8.onnx", out=out)
            return partial(logistic_regression, unit_rows(np.load(out)))

        return _on_parts(accuracy_on)


def behaviour() -> list[float]:
    """A few features, and the accuracy of the shipped metric on made-up embeddings."""
    rng, shipped = np.random.default_rng(0), Prior.of(samples.encoder())
    assert shipped
    labels, width = np.arange(400) // 40, len(shipped.centre)
    x = rng.normal(size=(10, width))[labels] + 4 * rng.normal(size=(400, width))
    crops = unit_rows(x[:, None] + rng.normal(size=(400, 4, width))).astype(np.float16)
    found = {
        "x": unit_rows(x).astype(np.float32),
        "crops": crops,
        "labels": labels,
        "asked": labels < 0,
    }
    accuracies = [prior.accuracy(found, each, shipped) for each in prior.trials(found, None, 1, 3)]
    return [*samples.behaviour(), *shipped.log_weights.ravel().tolist(), *accuracies]


def _difference(first: np.ndarray, second: np.ndarray) -> str:
    return "{:+.1f} ± {:.1f}".format(*mean_and_interval(first - second))


def _accuracy_table(found: Record, ways: str) -> Table:
    rows = [[title] for title in (*samples.NAMES.values(), "mean")]
    for shots in SHOTS:
        sets = 100 * np.array(list(found[f"{ways}, {shots}"].values()))
        for row, (ours, theirs) in zip(rows, np.r_[sets, [sets.mean(0)]].mT, strict=True):
            row += [f"{ours.mean():.1f} / {theirs.mean():.1f}", _difference(ours, theirs)]
    header = ["set", "one example: ours / baseline", "lead", "five examples", "lead"]
    return Table("", header, rows)


def _variants_table(found: dict[str, Record]) -> Table:
    usual, rows = 100 * np.array(found["small"]["accuracy"]), []
    for title, record in found.items():
        rows.append([title])
        for own, other in zip(100 * np.array(record["accuracy"]), usual, strict=True):
            rows[-1] += [f"{own.mean():.1f}", "" if title == "small" else _difference(own, other)]
    return Table("", ["backbone", "one example", "change", "five examples", "change"], rows)


def build(lab: Lab) -> Outputs:
    lab = lab if samples.available() and not lab.smoke else lab.without_running()
    outputs: Outputs = {}
    if found := lab.stored("photo-accuracy", [SHOTS, GALLERIES], _beside_the_baseline, behaviour):
        outputs |= {f"photos-accuracy-{ways}": _accuracy_table(found, ways) for ways in WAYS}

    def variants() -> Record:
        rows = {title: _on_parts(partial(_variant, title)) for title in VARIANTS}
        return {"rows": rows | {"the baseline": _on_parts(_baseline)}}

    found = lab.stored("photo-backbones", VARIANTS, variants, behaviour)
    lab = lab if "FEWSHOT_PEERS" in os.environ else lab.without_running()
    onnx = lab.stored("photo-onnx", [_CLASSES, _IMAGES_A_CLASS], _onnx_int8, list)
    if found and onnx:
        rows = found["rows"] | {"the baseline, on ONNX Runtime's int8": onnx}
        outputs["photos-backbones"] = _variants_table(rows)
    return outputs
