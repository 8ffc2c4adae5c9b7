"""docs/architecture.md's ways to add a loss, a network, a data set and a result."""

import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from experiments import dependence
from experiments.lab import Lab
from fewshot_jax import FewshotError, load_model, losses, recipes, train
from fewshot_jax._runtime import storage
from fewshot_jax.models import MLP
from tests import support
from tests.support import ROOT

NETWORK = """
import flax.linen as nn

class Network(nn.Module):
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.widths[0])(x) * nn.sigmoid(nn.Dense(self.widths[0])(x))
"""
BUILDER = '''
import numpy as np
import tensorflow_datasets as tfds

class Shades(tfds.core.GeneratorBasedBuilder):
    """Dark and light squares."""

    VERSION = "1.0.0"

    def _info(self):
        image = tfds.features.Tensor(shape=(8, 8, 1), dtype=np.uint8)
        features = {"image": image, "label": tfds.features.ClassLabel(num_classes=2)}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        for row in range(40):
            yield row, {"image": np.full((8, 8, 1), row + row % 2 * 200, "B"), "label": row % 2}
'''


def test_the_documented_loss_trains():
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S)
    labels, found = np.arange(100) % 10, []
    names = {
        "jax": jax,
        "losses": losses,
        "MLP": MLP,
        "inputs": np.eye(10)[labels],
        "labels": labels,
    }
    exec(code, names | {"train": lambda *a, **k: found.append(train(*a, **k))})
    assert found[0].history[-1]["loss"] < -4  # Ten classes allow −4.5.


def test_a_network_is_one_file():
    shutil.copytree(
        ROOT / "fewshot_jax", "fewshot_jax", ignore=shutil.ignore_patterns("*.safetensors")
    )
    Path("fewshot_jax/models/gated.py").write_text(NETWORK)
    support.python(
        "import numpy as np, fewshot_jax as fs; from fewshot_jax.models.gated import Network\n"
        "x = np.eye(4); trained = fs.train(Network((3,)), lambda f: f.sum(), x, steps=1)\n"
        "trained.save('model'); assert (fs.load_model('model').embed(x) == trained.embed(x)).all()",
        JAX_NUM_CPU_DEVICES="1",
    )
    header, arrays = storage.load(Path("model"), "model")
    for name in ("gated", "os", "..cli"):
        header["network"]["name"] = name
        storage.save(Path("model"), "model", header, arrays)
        with pytest.raises(FewshotError, match="no network named"):
            load_model("model")


def test_a_data_set_is_one_file(fewshot):
    Path("shades.py").write_text(BUILDER)
    done = fewshot(
        "train-mcr --dataset tfds:shades.py --steps 40 --loss logloss --no-report", support.TINY
    )
    assert done.status == 0 and "100.00" in done.out


def test_a_result_goes_stale_with_its_code_and_not_with_a_new_setting(monkeypatch):
    monkeypatch.setattr("experiments.lab.RESULTS", Path())
    counter = iter(range(9))

    def number(settings, code):
        return Lab().stored("r", settings, lambda: {"n": next(counter)}, lambda: code, {"new": 0})[
            "n"
        ]

    assert number({"old": 1}, [1.0]) == number({"old": 1, "new": 0}, [1.001]) == 0
    assert number({"old": 1, "new": 0}, [1.1]) == 1
    assert number({"old": 1, "new": 5}, [1.1]) == 2


def test_a_changed_algorithm_changes_a_recipes_behaviour(monkeypatch):
    recipe = recipes.MCR["sprint"].updated(loss="hscore")
    before = dependence.behaviour(recipe)
    dependence._toy_run.cache_clear()
    monkeypatch.setattr("fewshot_jax.optim._ITERATIONS", 1)
    assert not dependence.same(before, dependence.behaviour(recipe))
