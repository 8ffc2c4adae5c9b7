"""The `paper` recipe in full: the H-score against log-loss."""

from experiments.lab import Lab, Outputs, accuracy
from fewshot_jax.recipes import MCR
from fewshot_jax.reporting.tables import LOSS_NAMES, Table

REFERENCE_SCRIPT = {"hscore": "98.54", "logloss": "98.95"}


def build(lab: Lab) -> Outputs:
    rows = []
    for loss, name in LOSS_NAMES.items():
        runs = lab.seeds(f"paper-{loss}", 3, MCR["paper"].updated(loss=loss), "mnist")
        ours = accuracy(runs, "models", loss, "accuracy", digits=2)
        rows.append([name, ours, REFERENCE_SCRIPT[loss], str(len(runs))])
    header = ["loss", "MNIST test accuracy, %", "the reference script", "seeds"]
    return {"mcr-paper": Table("", header, rows, "12 epochs (5,628 steps), no augmentation.")}
