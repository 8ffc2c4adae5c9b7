"""The classifier recipes on MNIST."""

from experiments.lab import Lab, Outputs, accuracy, budget
from fewshot_jax.recipes import MCR
from fewshot_jax.reporting.tables import LOSS_NAMES, Table


def build(lab: Lab) -> Outputs:
    rows = []
    for name, seeds, losses in (
        ("sprint", 5, "hscore"),
        ("fast", 3, "both"),
        ("best", 2, "hscore"),
    ):
        runs = lab.seeds(f"mnist-{name}", seeds, MCR[name].but(loss=losses), "mnist")
        for loss in runs[0]["models"] if runs else ():
            ours = accuracy(runs, "models", loss, "accuracy", digits=2)
            rows.append(
                [
                    f"`{name}`",
                    LOSS_NAMES[loss],
                    ours,
                    str(len(runs)),
                    f"{MCR[name].epochs:g}",
                    budget(runs, "models", loss),
                ]
            )
    header = ["recipe", "loss", "MNIST test accuracy, %", "seeds", "epochs", "training"]
    return {
        "mnist": Table(
            "",
            header,
            rows,
            "Affine jitter in training (`best`: elastic too); one model, one view.",
        )
    }
