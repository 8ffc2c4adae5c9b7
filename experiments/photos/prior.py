"""Fits the default backbone's prior to the tuning classes: `python -m experiments.photos.prior`."""

from dataclasses import replace

import numpy as np

from experiments.photos import samples
from fewshot_jax._runtime import storage
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.embedding.model_file import PHOTO_CALIBRATION
from fewshot_jax.evaluation import verification
from fewshot_jax.evaluation.calibration import PHOTO_PRIOR, Calibration
from fewshot_jax.open_set.views import Views


def _compare(queries: np.ndarray, support: np.ndarray) -> np.ndarray:
    """A row holds an image as a query, and then as an example, which is the mean of its views."""
    return np.split(queries, 2, -1)[0] @ np.split(support, 2, -1)[1].mT


def fit(name: str) -> Calibration:
    found = samples.embedded(name)
    data = Dataset.named(found["x"], found["labels"])
    views = Views.of(found["x"], found["views"], np.zeros(len(data), int))
    assert views
    both = replace(data, images=np.concatenate([found["x"], views.merged()], 1))
    both = both.where(~found["asked"]).only(np.arange(len(data.class_names)) % 2 == 0)
    return verification.calibrate(_compare, np.asarray(both.images), both)


def main() -> None:
    first, second = (vars(fit(name)) for name in ("grocery", "ucmerced"))
    second["tail_scores"] = np.interp(
        first["tail_chances"], second["tail_chances"], second["tail_scores"]
    )
    second["tail_chances"] = first["tail_chances"]
    mean = {
        key: [float(f"{x:.4g}") for x in np.ravel(np.add(first[key], second[key]) / 2)]
        for key in first
    }
    header = {key: each if len(each) > 1 else each[0] for key, each in mean.items()}
    storage.write_json(PHOTO_CALIBRATION, header | PHOTO_PRIOR)


if __name__ == "__main__":
    main()
