"""MNIST and Omniglot themselves. These run when FEWSHOT_ARCHIVES is set."""

from pathlib import Path

import numpy as np
import pytest

from experiments.oneshot import baselines
from fewshot_jax.data import splits
from fewshot_jax.data.settings import Preprocessing
from fewshot_jax.data.sources import open_source
from tests import support
from tests.support import finish, read_json, start

pytestmark = [support.real_data, pytest.mark.usefixtures("compiled_as_for_users")]


def test_the_splits_share_no_alphabet():
    train, validation, *_ = splits.by_class(open_source("omniglot"), Preprocessing(8), False)
    assert (len(train), len(train.class_names), len(train.alphabet_classes)) == (19_280, 964, 30)
    assert len(validation.alphabet_classes) == 10
    assert len({*train.alphabets, *validation.alphabets, *splits.EVAL10}) == 50
    assert (np.bincount(train.drawers)[1:] == 964).all()


def test_the_baselines_on_the_official_runs():
    found = baselines.measure()
    assert found["pixel nearest neighbour"]["mean"] == pytest.approx(0.19)
    assert found["modified Hausdorff"]["mean"] == pytest.approx(0.6125)


def test_the_shipped_encoder():
    done = finish(start("eval-oneshot --views 1 --out run"))
    results = read_json("run/results.json")
    assert done.status == 0 and list(results["by_ways"]) == ["2", "5", "6", "10", "15", "16", "20"]
    assert results["official"]["model"]["mean"] >= 0.955
    assert results["splits"]["eval10"]["within-alphabet"]["mean"] >= 0.88
    assert results["splits"]["eval10"]["unstructured"]["mean"] >= 0.96
    gallery = results["open_set"]["unstructured"]
    assert (
        gallery["enrolled"] == 20
        and gallery["auroc"] >= 0.95
        and gallery["calibration_error"] <= 0.05
    )
    assert (
        "Tibetan" in Path("run/report.html").read_text()
        or "Gurmukhi" in Path("run/report.html").read_text()
    )


@pytest.mark.parametrize("seed", [1, 2])
def test_the_sprint_learns_on_any_seed(seed):
    assert (
        finish(
            start("train-mcr --recipe sprint --loss hscore --no-report --out run --seed", seed)
        ).status
        == 0
    )
    results = read_json("run/results.json")
    assert results["images"] == 10_000 and results["models"]["hscore"]["accuracy"]["mean"] > 0.99
