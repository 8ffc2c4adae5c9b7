"""Training the Omniglot encoder through MCR's closed form, beside two usual losses."""

from pathlib import Path

from experiments.lab import NOT_MEASURED, Lab, Outputs, Record, accuracy
from fewshot_jax import episodic, evaluate, load_model
from fewshot_jax.data import splits
from fewshot_jax.data.sources import open_source
from fewshot_jax.recipes import SIAMESE
from fewshot_jax.reporting.tables import Table

# Whitening is a closed form of its own, and would hide what the loss did.
RECIPE = SIAMESE["fast"].updated(steps=300, validate_every=0, views=1, whiten=0)
# Each loss is tried at a third of its default `--scale`, at that, and at three times it.
SCALES = {"mcr": (7, 20, 60), "prototypical": (5, 15, 45), "supcon": (10, 30, 90)}
HEADS = {"prototypes": episodic.prototypes, "mcr": episodic.mcr}
CELLS = {f"{shots}-shot, `{head}`": (shots, head) for shots in (1, 5) for head in HEADS}
WAYS, QUERIES, EPISODES, SEEDS = 20, 5, 400, 3


def _measure(folder: Path) -> Record:
    """Within-alphabet accuracy in each cell. Only the validation half chooses anything."""
    model = load_model(folder)
    data = open_source("omniglot").load("evaluation", model.preprocessing)
    found: Record = {}
    for split in ("validation", "eval10"):
        part = data.only(splits.omniglot_splits(data)[split])
        embeddings = model.embed_prepared(part.images)
        alphabets = [part.alphabets[label] for label in part.labels]  # type: ignore[index]
        options: Record = {"ways": WAYS, "queries": QUERIES, "episodes": EPISODES}
        options["groups"] = alphabets
        found[split] = {
            cell: evaluate(
                embeddings, part.labels, shots=shots, head=HEADS[head], **options
            ).summary
            for cell, (shots, head) in CELLS.items()
        }
    return found


def _runs(lab: Lab, loss: str, scale: int, seeds: int) -> list[Record]:
    recipe = RECIPE.updated(loss=loss, scale=scale)
    return lab.seeds(f"through-{loss}-scale{scale}", seeds, recipe, "omniglot", _measure)


def _on_validation(run: Record) -> float:
    return 100 * sum(run["validation"][cell]["mean"] for cell in CELLS) / len(CELLS)


def build(lab: Lab) -> Outputs:
    tuning, rows, hardware = [], [], NOT_MEASURED
    for loss in lab.some(list(SCALES)):
        scales = SCALES[loss][:1] if lab.smoke else SCALES[loss]
        tried = {s: _on_validation(run) for s in scales for run in _runs(lab, loss, s, 1)}
        tuning += [[f"`{loss}`", str(scale), f"{score:.1f}"] for scale, score in tried.items()]
        best = max(tried, key=tried.__getitem__, default=scales[0])
        runs = _runs(lab, loss, best, SEEDS)
        rows.append([f"`{loss}`", str(best), *(accuracy(runs, "eval10", cell) for cell in CELLS)])
        hardware = runs[0]["hardware"] if runs else hardware
    note = (
        f"{WAYS}-way within-alphabet accuracy on eval10, %, by shots and by the head that names "
        f"the queries; {EPISODES} episodes of {QUERIES} queries a class. The `fast` network, "
        f"{RECIPE.steps} steps of {RECIPE.batch_size} images, affine and elastic jitter, rotations "
        f"and mirror images as classes; no whitening, one view. ± is over {SEEDS} seeds. "
        f"{hardware}."
    )
    tuning_note = "The mean of the same four cells on the validation alphabets, with one seed."
    return {
        "through-mcr": Table("", ["`--loss`", "`--scale`", *CELLS], rows, note),
        "through-mcr-scales": Table("", ["`--loss`", "`--scale`", "%"], tuning, tuning_note),
    }
