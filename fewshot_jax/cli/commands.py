"""From flags to jobs. Each command imports what it needs only once its flags have parsed."""

import argparse
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import tyro

from fewshot_jax import recipes, terminal
from fewshot_jax.cli import flags, process
from fewshot_jax.errors import FewshotError
from fewshot_jax.reporting import tables
from fewshot_jax.settings import Cluster, RunOptions

Flags = TypeVar("Flags")


def _parse(kind: type[Flags], command: str, arguments: list[str], **options: Any) -> Flags:
    config = (tyro.conf.OmitArgPrefixes, tyro.conf.AvoidSubcommands, tyro.conf.DisallowNone)
    return tyro.cli(kind, prog=f"fewshot {command}", args=arguments, config=config, **options)


def _show(results: Any, build: Callable[[Any], list[tables.Table]]) -> None:
    if results:
        for table in build(results):
            table.print()
        terminal.note(f"Results are in {results['folder']}")


def _training(
    kind: Any, command: str, named: Mapping[str, Any], dataset: str, arguments: list[str]
) -> tuple[Any, Any, RunOptions]:
    """The recipe, data and options. Flags override the defaults that recipe and data set."""
    early = argparse.ArgumentParser(f"fewshot {command}", add_help=False, allow_abbrev=False)
    early.add_argument("--recipe", choices=named, default="fast")
    name = early.parse_known_args(arguments)[0].recipe
    default = kind(
        recipe=name, training=named[name], dataset=dataset, run=RunOptions(), cluster=Cluster()
    )
    given = _parse(kind, command, arguments, default=default)
    process.join(given.cluster)

    from fewshot_jax.data.sources import open_source
    from fewshot_jax.jobs.common import initial_model

    source = open_source(given.dataset, given.kind)
    init = initial_model(given.training.init) if given.training.init else None
    fitted = recipes.adapted(named[name], source, init)
    if fitted != named[name]:
        given = _parse(kind, command, arguments, default=replace(default, training=fitted))
    return given.training, source, given.run


def train_mcr(arguments: list[str]) -> None:
    job = _training(flags.TrainMCR, "train-mcr", recipes.MCR, "mnist", arguments)
    from fewshot_jax.jobs import classify

    _show(classify.train_mcr(*job), tables.classifier_tables)


def train_siamese(arguments: list[str]) -> None:
    job = _training(flags.TrainSiamese, "train-siamese", recipes.SIAMESE, "omniglot", arguments)
    from fewshot_jax.jobs import siamese

    _show(siamese.train_siamese(*job), tables.oneshot_tables)


def eval_oneshot(arguments: list[str]) -> None:
    given = _parse(flags.EvalOneshot, "eval-oneshot", arguments)
    from fewshot_jax.data.sources import open_source
    from fewshot_jax.jobs.evaluate import evaluate_oneshot
    from fewshot_jax.model import load_oneshot_model

    model, options = load_oneshot_model(given.model), RunOptions(given.out, report=given.report)
    results = evaluate_oneshot(model, open_source(given.dataset), given.sampling, options)
    _show(results, tables.oneshot_tables)


def demo(arguments: list[str]) -> None:
    out = _parse(flags.Demo, "demo", arguments).out
    for command in (train_mcr, eval_oneshot):
        folder = ["--out", str(out / command.__name__.replace("_", "-"))] if out else []
        command(["--dataset", "digits", *folder])


def _describe(path: object, gallery: Any) -> str:
    counts = f"{len(gallery.classes):,} classes, {len(gallery.labels):,} examples"
    return f"{path}: {counts}; made with {gallery.model_name}"


def enroll(arguments: list[str]) -> None:
    given = _parse(flags.Enroll, "enroll", arguments)
    from fewshot_jax.inference.gallery import Gallery

    with Gallery.updating(given.out, given.model) as gallery:
        gallery.add_folder(given.folder)
    terminal.note(_describe(given.out, gallery))


def predict(arguments: list[str]) -> int:
    given = _parse(flags.Predict, "predict", arguments)
    if not given.images:
        raise FewshotError("Name at least one image or folder after the gallery or model.")
    from fewshot_jax.jobs import predict as job

    return 1 if job.predict(given.source, given.images, given.answers) else 0


def list_classes(arguments: list[str]) -> None:
    given = _parse(flags.List, "list", arguments)
    from fewshot_jax.inference.gallery import Gallery

    gallery = Gallery.load(given.gallery)
    header, rows = ["class", "examples"], [list(map(str, row)) for row in gallery.classes.items()]
    if given.examples:
        header, rows = ["example"], [[name] for name in sorted(gallery.names)]
    tables.Table(_describe(given.gallery, gallery), header, rows).print()


def audit(arguments: list[str]) -> None:
    given = _parse(flags.Audit, "audit", arguments)
    from fewshot_jax.inference.gallery import Gallery
    from fewshot_jax.reporting import audit as report
    from fewshot_jax.reporting import page

    if given.sheet:
        page.require_free(given.sheet, report.TITLE)
    gallery = Gallery.load(given.gallery)
    found = gallery.audit()
    print(report.summary(found), end="\n\n", flush=True)
    for table in report.tables(found, max(given.rows, 0)):
        table.print()
    if given.sheet:
        report.write(given.sheet, given.gallery.name, found, gallery.names)


def _update(given: flags.OnGallery, change: Callable[[Any], object]) -> None:
    from fewshot_jax.inference.gallery import Gallery

    if not given.gallery.exists():
        raise FewshotError(f"There is no gallery file at {given.gallery}.")
    with Gallery.updating(given.gallery) as gallery:
        change(gallery)
    terminal.note(_describe(given.gallery, gallery))


def remove(arguments: list[str]) -> None:
    given = _parse(flags.Remove, "remove", arguments)
    if not given.names:
        raise FewshotError("Name at least one class or example to remove.")
    _update(given, lambda gallery: gallery.remove(*given.names))


def calibrate(arguments: list[str]) -> None:
    given = _parse(flags.Calibrate, "calibrate", arguments)
    if not given.folder and not given.reset:
        raise FewshotError("Name a folder to calibrate on, or pass --reset.")
    steps = [None] * given.reset + [given.folder] * bool(given.folder)
    _update(given, lambda gallery: [gallery.calibrate(step) for step in steps])


def export(arguments: list[str]) -> None:
    given = _parse(flags.Export, "export", arguments)
    if given.out.exists():
        raise FewshotError(f"{given.out} exists already. Choose another --out.")
    from fewshot_jax.model import load_model

    load_model(given.model).export(given.out)
    terminal.note(f"Wrote {given.out}")


HANDLERS: dict[str, Callable[[list[str]], int | None]] = {
    "demo": demo,
    "train-mcr": train_mcr,
    "train-siamese": train_siamese,
    "eval-oneshot": eval_oneshot,
    "enroll": enroll,
    "predict": predict,
    "list": list_classes,
    "remove": remove,
    "audit": audit,
    "calibrate": calibrate,
    "export": export,
}
