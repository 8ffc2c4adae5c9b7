"""Running one contender in a process of its own, and reading its time and peak memory."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple


class Sample(NamedTuple):
    seconds: list[float]
    megabytes: float
    value: float | None = None


# A child's peak memory starts from its parent's, so a fresh, small parent measures it.
_MEASURE = (
    "import resource, subprocess, sys, time; began = time.perf_counter();"
    "status = subprocess.call(sys.argv[1:]); seconds = time.perf_counter() - began;"
    "print(seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(status)"
)


def process(command: list[Any], environment: Mapping[str, str] | None = None) -> tuple[Sample, str]:
    """The whole process's time and memory, and its last line."""
    variables = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    arguments = [sys.executable, "-c", _MEASURE, *map(str, command)]
    with tempfile.TemporaryDirectory() as empty:  # No image has been embedded before.
        variables |= {"FEWSHOT_CACHE_DIR": empty} | dict(environment or {})
        done = subprocess.run(arguments, capture_output=True, text=True, env=variables, check=False)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr[-2000:]}")
    *_, last, measures = ["", *done.stdout.splitlines()]
    seconds, peak = map(float, measures.split())
    return Sample([seconds], peak / (1024**2 if sys.platform == "darwin" else 1024)), last


def work(python: Any, module: str, **request: Any) -> Sample:
    """A worker's own timings; its whole process's where it gives none."""
    sample, last = process(
        [python, "-m", f"experiments.bench.{module}", json.dumps(request, default=str)],
    )
    return sample._replace(**json.loads(last))


def in_two_processes(**request: Any) -> Sample:
    """Our worker as both hosts of a cluster on loopback. The first one times the work."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        cluster = {"coordinator": f"127.0.0.1:{free.getsockname()[1]}", "processes": 2}

    def host(number: int) -> Sample:
        return work(sys.executable, "ours", **request, cluster=cluster | {"process_id": number})

    with ThreadPoolExecutor(2) as pool:
        first, _ = pool.map(host, range(2))
    return first


def fewshot(*arguments: Any, **environment: str) -> Sample:
    return process([sys.executable, "-m", "fewshot_jax", *arguments], environment)[0]


def _train(command: str, seed: int, folder: str, **environment: str) -> tuple[Sample, Any]:
    flags = "--no-report", "--seed", seed, "--out", f"{folder}/run"
    sample = fewshot(*command.split(), *flags, **environment)
    return sample, json.loads(Path(folder, "run/results.json").read_text())


def sprint(seed: int, cold: bool = False, training_only: bool = False) -> Sample:
    with tempfile.TemporaryDirectory() as folder:
        cache = {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"} if cold else {}
        sample, results = _train("train-mcr --recipe sprint --loss hscore", seed, folder, **cache)
    model = results["models"]["hscore"]
    seconds = [model["seconds"]] if training_only else sample.seconds
    return Sample(seconds, sample.megabytes, model["accuracy"]["mean"])


def oneshot_sprint(seed: int) -> Sample:
    """The training time, and the accuracy on the official runs."""
    with tempfile.TemporaryDirectory() as folder:
        sample, results = _train("train-siamese --recipe sprint", seed, folder)
        accuracy = work(sys.executable, "ours", work="official", model=f"{folder}/run").value
    return Sample([results["seconds"]], sample.megabytes, accuracy)


Contender = Callable[[int], Sample]  # from the round's number
