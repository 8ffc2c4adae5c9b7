"""Runs that are killed, stopped, starved of disk, or spread over two processes."""

import resource
import signal
import socket
import time
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fewshot_jax import load_model
from fewshot_jax.training import checkpoints
from fewshot_jax.training.runs import open_run
from fewshot_jax.training.settings import RunOptions
from tests import support
from tests.support import TINY, finish, start
from tests.training.test_training import weights_of


@pytest.fixture
def command(glyphs):
    return support.words(
        "train-mcr --loss hscore --no-report --framing pixels --dataset", glyphs, TINY
    )


def saved_step(folder="run"):
    return checkpoints.latest(Path(folder, "checkpoints/hscore"))


def writing():
    return any(Path("run/checkpoints/hscore").glob("*tmp*"))


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, finish(process).err
        assert time.monotonic() < deadline
        time.sleep(0.002)


def test_twenty_kills_change_nothing(command):
    command = (*command, "--steps 2000 --dropout 0.25")
    assert finish(start(*command, "--out whole --checkpoint-every 1000")).status == 0
    rng, writes_cut = np.random.default_rng(0), 0
    for kill in range(20):
        before = saved_step()
        process = start(*command, "--out run --resume --checkpoint-every 20")
        if kill % 5 == 0:  # While it starts or restores.
            time.sleep(rng.uniform(0.1, 2))
        else:
            wait_for(lambda before=before: saved_step() > before, process)
            time.sleep(rng.uniform(0, 0.08))
        if kill % 5 == 1:  # On a busy machine, chance alone may miss every write.
            wait_for(writing, process)
        process.kill()
        assert finish(process).status == -signal.SIGKILL
        writes_cut += writing()
    assert writes_cut
    assert finish(start(*command, "--out run --resume --checkpoint-every 1000")).status == 0
    assert load_model("run").fingerprint == load_model("whole").fingerprint
    assert Path("run/metrics.jsonl").read_text() == Path("whole/metrics.jsonl").read_text()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_four_devices_resume_on_one(command, number):
    process = start(*command, "--steps 1500", devices=4)
    metrics = Path("runs/train-mcr-1/metrics.jsonl")
    wait_for(lambda: metrics.exists() and metrics.stat().st_size, process)
    process.send_signal(number)
    stopped, step = finish(process), saved_step("runs/train-mcr-1")
    assert stopped.status == 128 + number and f"saved at step {step}" in stopped.err
    resumed = finish(start(*command, "--steps 1500 --resume"))
    assert resumed.status == 0 and f"from step {step}" in resumed.err


def test_folders_are_never_overwritten_shared_or_resumed_differently(fewshot, command):
    command = (*command, "--steps 2 --out run")
    assert fewshot(*command).status == 0
    before = Path("run/model.safetensors").read_bytes()
    assert "is not empty" in fewshot(*command).err
    assert "--seed was 0, and is 3" in fewshot(*command, "--resume --seed 3").err
    with open_run({"command": "train-mcr"}, RunOptions(Path("run"), resume=True)):
        assert "Another run is using" in fewshot(*command, "--resume").err
    assert fewshot(*command, "--resume").status == 0
    assert Path("run/model.safetensors").read_bytes() == before


def test_a_damaged_checkpoint_and_a_full_disk_are_named(fewshot, command):
    command = (*command, "--steps 30 --checkpoint-every 10 --out run --resume")
    fewshot(*command)
    expected = weights_of("run")
    Path("run/model.safetensors").unlink()
    for file in Path("run/checkpoints/hscore/30/arrays").rglob("d/*"):
        file.write_bytes(file.read_bytes()[:-9])
    damaged = fewshot(*command)
    assert damaged.status == 1 and "hscore/30 is damaged" in damaged.err
    Path("run/checkpoints/hscore/30").rename("aside")

    # Past this size writes fail, as they do on a full disk.
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limit[1]))
    try:
        process = start(*command, devices=4)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    full = finish(process)
    assert full.status == 1 and "free some disk space" in full.err and "Traceback" not in full.err
    assert saved_step() == 20 and fewshot(*command).status == 0
    assert (weights_of("run") == expected).all()


def test_a_non_finite_loss_stops_the_run_and_is_never_saved(fewshot, command):
    done = fewshot(
        *command, "--steps 50 --learning-rate 1e4 --no-batch-norm --checkpoint-every 1 --out run"
    )
    assert done.status == 1 and f"no longer finite at step {saved_step() + 1}" in done.err
    assert saved_step() > 0 and not Path("run/model.safetensors").exists()


def hosts(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        cluster = f"--coordinator 127.0.0.1:{probe.getsockname()[1]} --processes 2 --process-id"
    return [start(*arguments, cluster, number) for number in (0, 1)]


def test_two_processes_match_one_and_survive_a_death(fewshot, command):
    command = (*command, "--steps 200 --no-center --learning-rate 1e-4 --checkpoint-every 20")
    fewshot(*command, "--out alone")
    first, second = hosts(*command, "--out run")
    wait_for(saved_step, first)
    second.kill()
    assert finish(first).status != 0 and finish(second).status != 0 and saved_step() < 200

    first, second = map(finish, hosts(*command, "--out run --resume"))
    assert first.status == second.status == 0
    assert "accuracy" in first.out and "accuracy" not in second.out
    assert_allclose(weights_of("run"), weights_of("alone"), atol=2e-3)
    logs = [
        [line.split()[-1][:-1] for line in Path(name, "metrics.jsonl").read_text().splitlines()]
        for name in ("run", "alone")
    ]
    assert_allclose(*np.array(logs, float), atol=1e-3)
