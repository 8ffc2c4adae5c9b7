"""Several seeds, and `fewshot compare`."""

import json
import re
import shutil
from pathlib import Path

from tests.support import TINY, read_json


def write_run(folder, accuracy=None, **settings):
    Path(folder).mkdir(parents=True)
    config = {"format_version": 2, "command": "train-mcr", "steps": 2, "seed": 0} | settings
    Path(folder, "config.json").write_text(json.dumps(config))
    Path(folder, "metrics.jsonl").write_text('{"stage": "hscore", "step": 1, "loss": 1}\n{"st')
    if accuracy:
        results = {"split": "test", "models": {"hscore": {"accuracy": {"mean": accuracy}}}}
        Path(folder, "results.json").write_text(json.dumps(results))


def test_groups_differences_and_intervals(fewshot):
    for seed, accuracy in enumerate([0.90, 0.92, 0.94, None]):
        write_run(f"runs/a/seed-{seed}", accuracy, seed=seed, dataset="<b>$x$")
    write_run("runs/b", 0.5, dataset="other")
    shutil.copytree("runs/a/seed-0", "runs/copy")
    done = fewshot("compare runs runs/b")
    # Student's t for two degrees of freedom is 4.303, and the standard error 2 / √3.
    assert re.search(r"H-score, test +92.00 ± 4.97 \(3 seeds\) +50.00 \(one seed\)", done.out)
    assert re.search(r"dataset +<b>\$x\$ +other", done.out) and "steps" not in done.out
    assert "3, no results" in done.out and "runs/copy is left out" in done.err
    page = Path("runs/compare.html").read_text()
    assert page.count("data:image/png") == 1 and "<b>$" not in page and "&lt;b&gt;" in page
    assert fewshot("compare runs/b").status == 0  # It may replace its own page.


def test_a_damaged_run_is_named_and_another_page_is_kept(fewshot):
    write_run("run", 0.5)
    Path("mine.html").write_text("mine")
    assert "no earlier sheet" in fewshot("compare run --sheet mine.html").err
    Path("run/results.json").write_text("{")
    assert "run is damaged" in fewshot("compare run").err


def test_each_seed_is_the_run_that_it_would_be_alone(fewshot, glyphs):
    command = "train-mcr --loss hscore --steps 5 --no-report --dataset", glyphs, TINY
    done = fewshot(*command, "--seeds 3 1")
    assert done.status == 0 and "(2 seeds)" in done.out
    fewshot(*command, "--seed 1 --out alone")
    logs = [Path(f, "metrics.jsonl").read_text() for f in ("alone", *Path("runs").glob("*/seed-*"))]
    assert logs.count(logs[0]) == 2 and len(logs) == 3
    assert "holds a run" in fewshot(*command, "--seeds 5 1 --out runs/train-mcr-1").err
    assert "(3 seeds)" in fewshot(*command, "--seeds 3 1 5 --resume").out
    assert read_json("runs/train-mcr-1/seed-5/config.json")["seed"] == 5
