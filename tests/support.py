"""Drawings and small helpers that the tests share."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image, ImageDraw

ROOT = Path(__file__).parent.parent
TINY = "--layers 8x3p 8x3p --size 16 --features 12 --hidden 0 --batch-size 24 --optimizer adamw"
real_data = pytest.mark.skipif(
    not os.environ.get("FEWSHOT_ARCHIVES"), reason="FEWSHOT_ARCHIVES is not set"
)


class Finished(NamedTuple):
    status: int
    out: str
    err: str


def words(*arguments):
    """Strings are split at spaces; paths and numbers stay whole."""
    return [word for a in arguments for word in (a.split() if isinstance(a, str) else [str(a)])]


def start(*arguments, devices=1, **options):
    """`fewshot` as a process of its own."""
    return subprocess.Popen(
        [sys.executable, "-m", "fewshot_jax", *words(*arguments)],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def finish(process):
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    return Finished(process.returncode, out, err)


def python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def read_json(path):
    return json.loads(Path(path).read_text())


def exported(path):
    import jax

    return jax.export.deserialize(bytearray(Path(path).read_bytes())).call


def assert_same_answers(found, json_lines, tolerance):
    """An export's outputs against those of `predict --format json`."""
    names, expected = json.loads(bytes(found["names"])), map(json.loads, json_lines.splitlines())
    columns = (np.asarray(found[key]) for key in ("scores", "label", "confidence", "known"))
    for answer, scores, label, confidence, known in zip(expected, *columns, strict=True):
        assert (names[label], known, scores.argmax()) == (
            answer["label"],
            answer["known"],
            label,
        ), answer
        assert abs(confidence - answer["confidence"]) < tolerance, (confidence, answer)


def glyph(label, hand=0, side=105, pen=3):
    """A scribble that is the same for a label, a little different in each hand; black on white."""
    points = np.random.default_rng(label).uniform(0.15, 0.85, (6, 2))
    points += np.random.default_rng([label, hand]).normal(0, 0.015, points.shape) * bool(hand)
    image = Image.new("L", (side, side), 255)
    ImageDraw.Draw(image).line((points * side).ravel().tolist(), 0, pen, joint="curve")
    return image


def glyph_folder(folder, labels, hands=(0,)):
    for label in labels:
        (Path(folder) / f"glyph {label}").mkdir(parents=True)
        for hand in hands:
            glyph(label, hand).save(Path(folder) / f"glyph {label}" / f"{hand}.png")
    return Path(folder)
