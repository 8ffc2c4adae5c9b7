import os
import re
import tomllib
from pathlib import Path

import nbclient
import nbformat
import pytest

from fewshot_jax import Gallery, Pile, cli
from tests.support import ROOT, finish, read_json, start


@pytest.mark.parametrize("command", ["", *cli.COMMANDS])
def test_help(fewshot, command):
    done = fewshot(command, "--help")
    assert done.status == 0 and f"fewshot {command}" in done.out


def test_version(fewshot):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert fewshot("--version")[:2] == (0, f"fewshot-jax {project['version']}\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("fly", "invalid choice"),
        ("trian-mcr", "Did you mean train-mcr?"),
        ("train-mcr --recipe slow", "invalid choice"),
        ("train-mcr --stepz 3", "--stepz"),
        ("train-mcr --steps 0", "--steps must be at least 1"),
        ("train-mcr --learning-rate nan", "--learning-rate must be"),
        ("train-mcr --layers 3by3", "32x3p"),
        ("train-mcr --dataset nowhere", "no file or folder"),
        ("train-mcr --dataset digits --layers 4x3p 4x3p 4x3p --size 4", "shrunk to nothing"),
        ("train-mcr --processes 2", "go together"),
        ("train-siamese --head l1", "--loss pair"),
        ("train-siamese --dataset digits --batch-size 7", "multiple of --examples"),
        ("train-siamese --dataset digits --recipe koch --layerwise conv9 0.1 0.9 0", "conv9"),
        ("eval-oneshot --model nowhere", "no model file"),
        ("eval-oneshot --dataset digits --ways 11", "10 classes, 1 short"),
        ("train-mcr --seeds 1 1", "different numbers"),
        ("train-mcr --dataset digits --seeds 0 -1", "--seed must be"),
        ("compare nowhere", "no run's folder"),
        ("enroll nowhere --out g", "not a folder"),
        ("predict nowhere image.png", "no gallery file"),
    ],
)
def test_mistakes_get_a_message_and_leave_nothing(fewshot, arguments, cause):
    done = fewshot(arguments)
    assert done.status and cause in " ".join(done.err.split())
    assert not [path for path in Path().rglob("[!.]*") if path.is_file()]


def test_the_demo_needs_no_download(compiled_as_for_users):
    Path("demo/photos").mkdir(parents=True)
    done = finish(start("demo --out demo"))
    assert done.status == 0, done.err
    assert read_json("demo/train-mcr/results.json")["models"]["hscore"]["accuracy"]["mean"] > 0.97
    trials = read_json("demo/eval-oneshot/results.json")["splits"]["all"]["unstructured"]
    assert trials["trials"] >= 10_000 and trials["mean"] > 0.5
    assert not any(Path("demo/photos").iterdir())  # A user's own folder is left alone.
    queries = sorted(Path("demo/new/drawings").iterdir())
    answers = Gallery().add_folder("demo/examples").predict(queries)
    assert [answer.label if answer.known else "?" for answer in answers] == [
        query.stem if Path("demo/examples", query.stem).exists() else "?" for query in queries
    ]
    labels = [x.label if x.known else "?" for x in Pile("demo/pile", "demo/examples").predict()]
    assert sorted(map(labels.count, set(labels))) == [2, 6, 8, 10, 12, 14, 16]


@pytest.mark.parametrize("command", ["train-mcr", "train-siamese", "train-siamese --recipe adapt"])
def test_short_help_names_real_flags_and_the_way_to_the_rest(fewshot, command):
    short, whole = (fewshot(command, flag).out for flag in ("--help", "--help-all"))
    some, every = (set(re.findall(r"--[a-z-]+", text)) for text in (short, whole))
    assert len(short.splitlines()) < 30 and 9 < len(some) < 16
    assert some - every <= {"--help-all"} < some and "--checkpoint-every" in every - some


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("experiments/notebooks/*.ipynb")), ids=lambda path: path.stem
)
def test_notebooks_run(path, monkeypatch, compiled_as_for_users):
    if "photographs" in path.stem and not os.environ.get("FEWSHOT_TEST_BACKBONE"):
        pytest.skip("FEWSHOT_TEST_BACKBONE is not set")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbclient.execute(nbformat.read(path, 4), cwd=".")
    assert notebook.cells[-1].outputs
