"""What is timed, and against whom."""

import sys
import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from experiments.bench import estimators, inputs, piles
from experiments.bench.contenders import (
    Contender,
    Sample,
    fewshot,
    in_two_processes,
    oneshot_sprint,
    process,
    sprint,
    work,
)
from fewshot_jax._runtime import backend

_ROUNDS = 3  # For the rows that have a target.
# For each loss, whether the peer's definition gives the same value.
_LOSSES = {
    "H-score": True,
    "supervised contrastive": True,
    "contrastive": False,
    "triplet, hard": True,
    "triplet, semi-hard": False,
    "cosine softmax": True,
    "ArcFace": True,
    "Proxy-Anchor": True,
    "Multi-Similarity": True,
}


class Case(NamedTuple):
    group: str
    name: str
    ours: Contender
    peers: dict[str, Contender]
    rounds: int = 1
    warm_up: bool = False  # a first, untimed run fills our caches
    same_value: bool = False


def _worker(python: Any, module: str, **request: Any) -> Contender:
    return lambda _: work(python, module, **request)


def has_bfloat16() -> bool:
    """Without it, the peers would emulate that type, and lose for no good reason."""
    return backend.fastest_type() != "float32"


def _photographs(peers: Path, scratch: Path) -> Iterator[Case]:
    @cache
    def exported() -> Path:
        work(peers, "peer_photos", work="to_onnx", folder=scratch)
        return scratch

    @cache
    def warm_up(*command: Any) -> None:
        process([*command, inputs.photographs(scratch, 16)])

    def ours(
        size: tuple[int, ...], precision: str = "fastest", backbone: str = "dinov2-small"
    ) -> Contender:
        def run(_: int) -> Sample:
            flags = "--format", "json", "--precision", precision
            gallery = inputs.photo_gallery(scratch, f"facebook/{backbone}")
            command = sys.executable, "-m", "fewshot_jax", "predict", *flags, gallery
            warm_up(*command)  # That fills the cache of compiled programs.
            return process([*command, inputs.photographs(scratch, *size)])[0]

        return run

    @cache  # Several rows share a peer's runs.
    def peer(size: tuple[int, ...], engine: str) -> Contender:
        def run(_: int) -> Sample:
            name = exported() / engine if engine.endswith(".onnx") else engine
            folder = inputs.photographs(scratch, *size)
            return work(peers, "peer_photos", work="predict", folder=folder, engine=name)

        return cache(run)

    torch_type = "bfloat16" if has_bfloat16() else "float32"
    sizes = {"1": (1,), "1,000 small": (1000,), "100 of 12 megapixels": (100, 4000)}
    for title, size in sizes.items():
        case = partial(Case, "photographs", rounds=3 if size == (1,) else 1, warm_up=size == (1,))
        fastest = {
            f"PyTorch, {torch_type}": peer(size, torch_type),
            "ONNX Runtime": peer(size, "float32.onnx"),
        }
        yield case(f"{title}, default", ours(size), fastest)
        quantized = {"ONNX Runtime, int8": peer(size, "int8.onnx")}
        yield case(f"{title}, int8", ours(size, "int8"), quantized)

    def exported_gallery(_: int) -> Sample:
        request = {"file": inputs.onnx_gallery(scratch), "folder": inputs.photographs(scratch, 1)}
        return work(peers, "peer_photos", work="answer", **request)

    bare = {"the bare backbone": peer((1,), "float32.onnx")}
    yield Case("photographs", "1, our ONNX export", exported_gallery, bare, 3, True)
    small: dict[str, Contender] = {"`dinov2-small`": cache(ours((200,)))}
    for name in ("dinov2-with-registers-small", "dinov2-base"):
        yield Case("photographs", f"200 small, `{name}`", ours((200,), backbone=name), small)


def _measures(peers: Path, scratch: Path) -> Iterator[Case]:
    path = scratch / "episodes.npz"
    for count, ways, shots, width in ((10_000, 5, 5, 384), (10_000, 5, 1, 64), (600, 20, 5, 640)):
        sizes = {"count": count, "ways": ways, "shots": shots, "width": width}
        ours = _worker(sys.executable, "measures", work="episodes", **sizes, save_to=path)
        peer = {"easyfsl": _worker(peers, "peer_measures", work="episodes", path=path)}
        title = f"{count:,} episodes, {ways}-way {shots}-shot, width {width}"
        yield Case("measures", title, ours, peer, same_value=True)
    for rows, width, each in ((60_000, 512, 5), (6000, 128, 60)):
        request = {"work": "retrieval", "rows": rows, "width": width, "each": each}
        ours = _worker(sys.executable, "measures", **request)
        peer = {"pytorch-metric-learning": _worker(peers, "peer_measures", **request)}
        title = f"retrieval, {rows:,} × {width}, {each} a class"
        yield Case("measures", title, ours, peer, same_value=True)


def _pairs(peers: Path, scratch: Path) -> Iterator[Case]:
    def halves(python: Any, module: str) -> Contender:
        return lambda seed: work(
            python, module, work="halves", data=inputs.mnist(scratch), seed=seed
        )

    zoo = {"cca-zoo": halves(peers, "peer_torch")}
    yield Case("pairs", "halves of digits, by `train`", halves(sys.executable, "ours"), zoo, 2)
    for contest in estimators.contests(scratch):
        yield Case("pairs", *contest, rounds=_ROUNDS)


def cases(peers: Path, scratch: Path) -> Iterator[Case]:
    def against_torch(group: str, title: str, **request: Any) -> Case:
        peer = (
            "pytorch-metric-learning" if group == "losses" and "H-score" not in title else "PyTorch"
        )
        contenders = {peer: _worker(peers, "peer_torch", **request)}
        if request.get("name") in ("paper", "koch") and not title.endswith(")"):
            contenders["Keras"] = _worker(peers, "peer_keras", **request)
        return Case(group, title, _worker(sys.executable, "ours", **request), contenders)

    untuned = {"koch": (24, 90), "paper": (100, 36), "fast": (96, 40)}
    for name, (batch, side) in untuned.items():
        step: dict[str, Any] = {"work": "step", "name": name}
        yield against_torch("steps", f"`{name}`", **step)._replace(rounds=_ROUNDS)
        if has_bfloat16():
            yield against_torch("steps", f"`{name}`, bfloat16", **step, precision="bfloat16")
        yield against_torch(
            "steps", f"`{name}` (batch {batch}, {side} px)", **step, batch_size=batch, size=side
        )
        yield against_torch("steps", f"`{name}` (in a notebook)", **step, notebook=True)

    alone = {"one process": _worker(sys.executable, "ours", work="loop", name="paper")}
    yield Case(
        "steps",
        "`paper`, two processes",
        lambda _: in_two_processes(work="loop", name="paper"),
        alone,
    )

    for name, title in (("MCR best", "`best`, train-mcr"), ("best", "`best`, train-siamese")):
        yield Case("steps", title, _worker(sys.executable, "ours", work="step", name=name), {})

    fenced, fused = (
        _worker(sys.executable, "ours", work="step", name="fast", fences=f) for f in (True, False)
    )
    yield Case("steps", "`fast`, fenced", fenced, {"with no fences": fused})

    for name in ("CNN", "MLP", "wide MLP"):
        title = f"`train`, a stock {name}"
        yield against_torch("steps", title, work="own", name=name)
        yield against_torch(
            "steps", f"{title} (in a notebook)", work="own", name=name, notebook=True
        )

    yield from _pairs(peers, scratch)
    yield from _measures(peers, scratch)

    yield against_torch("inference", "embed 1 image", work="embed", count=1)._replace(
        rounds=_ROUNDS
    )
    yield against_torch("inference", "embed 10,000 images", work="embed", count=10_000)._replace(
        rounds=_ROUNDS
    )
    yield against_torch("inference", "10,000 20-way trials", work="episodes")

    for name, same in _LOSSES.items():
        for rows, width in ((128, 128), (4096, 512), (128, 4096)):
            request: dict[str, Any] = {"work": "loss", "name": name, "rows": rows, "width": width}
            yield against_torch("losses", f"{name}, {rows}×{width}", **request)._replace(
                same_value=same
            )

    speedrun: dict[str, Contender] = {
        "PyTorch": lambda seed: work(
            peers, "peer_speedrun", work="speedrun", data=inputs.mnist(scratch), seed=seed
        )
    }
    yield Case("processes", "`sprint`, warm cache", sprint, speedrun, 5, True)
    yield Case("processes", "`sprint`, cold cache", partial(sprint, cold=True), speedrun)
    yield Case("training", "MNIST, `sprint`", partial(sprint, training_only=True), {}, 5, True)
    yield Case("training", "Omniglot, `sprint`", oneshot_sprint, {}, 5, True)

    def whole(*arguments: str) -> Contender:
        def run(_: int) -> Sample:
            out, cache = (tempfile.mkdtemp(dir=scratch) for _ in range(2))
            return fewshot(*arguments, "--out", out, JAX_COMPILATION_CACHE_DIR=cache)

        return run

    for command in ("demo", "train-mcr", "eval-oneshot", "train-siamese"):
        yield Case("processes", f"`{command}`, defaults", whole(command), {})

    def python(code: str) -> Contender:
        return lambda _: process([sys.executable, "-c", code])[0]

    floor = {"`import jax, optax`": python("import jax, optax")}
    yield Case(
        "processes",
        "`import fewshot_jax.losses`",
        python("import fewshot_jax.losses"),
        floor,
        5,
        True,
    )
    yield Case("processes", "`fewshot --help`", lambda _: fewshot("--help"), floor, 5, True)

    def predict(count: int) -> Contender:
        return lambda _: fewshot(
            "predict", inputs.gallery(scratch), inputs.drawings(scratch, count), "--format", "json"
        )

    def torch_predict(count: int) -> dict[str, Contender]:
        return {
            "PyTorch": lambda _: work(
                peers, "peer_torch", work="predict", folder=inputs.drawings(scratch, count)
            )
        }

    yield Case("processes", "`predict`, 1 image", predict(1), torch_predict(1), 3, True)
    yield Case(
        "processes", "`predict`, 2,000 images", predict(2000), torch_predict(2000), warm_up=True
    )
    yield Case("processes", "`predict`, 10,000 images", predict(10_000), torch_predict(10_000))

    for classes in (1000, 10_000):
        for job in ("enrol", "add a class", "predict 1", "predict 1,000"):
            request = {
                "work": "gallery",
                "path": scratch / "vectors",
                "classes": classes,
                "job": job,
            }
            yield Case(
                "galleries",
                f"{classes:,} classes: {job}",
                _worker(sys.executable, "ours", **request),
                {},
            )

    yield from (Case("galleries", *contest) for contest in piles.contests(scratch))
    yield from _photographs(peers, scratch)

    for count in (60_000, 600_000):
        streamed, resident = (
            _worker(sys.executable, "ours", work="stream", count=count, streamed=s)
            for s in (True, False)
        )
        yield Case(
            "streaming",
            f"streamed step, {count:,} images",
            streamed,
            {"in memory": resident},
            warm_up=True,
        )
