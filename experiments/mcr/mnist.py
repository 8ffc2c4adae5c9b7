"""The classifier recipes on MNIST."""

from experiments.lab import Lab, Outputs, Record, accuracy
from fewshot_jax.recipes import MCR
from fewshot_jax.reporting.tables import LOSS_NAMES, Table

PLAN = (("sprint", 5, "hscore"), ("fast", 3, "both"), ("best", 2, "hscore"))


def runs(lab: Lab) -> dict[str, list[Record]]:
    return {
        name: lab.seeds(f"mnist-{name}", seeds, MCR[name].updated(loss=loss), "mnist")
        for name, seeds, loss in PLAN
    }


def _sprint_lengths(lab: Lab) -> Table:
    """The evidence for `sprint`'s length."""
    recipe, rows = MCR["sprint"].updated(loss="hscore", holdout=10_000), []
    for steps in lab.some((115, 170, 230, 300, 460)):
        found = lab.seeds(f"sprint-held-out-{steps}", 5, recipe.updated(steps=steps), "mnist")
        rows.append([str(steps), accuracy(found, "models", "hscore", "accuracy", digits=2)])
    note = "Five seeds, trained on 50,000 digits and scored on the other 10,000 training digits."
    return Table("", ["`sprint`, steps", "held-out accuracy, %"], rows, note)


def build(lab: Lab) -> Outputs:
    rows = []
    for name, found in runs(lab).items():
        for loss in found[0]["models"] if found else ():
            ours = accuracy(found, "models", loss, "accuracy", digits=2)
            size = [str(len(found)), f"{MCR[name].epochs:g}"]
            rows.append([f"`{name}`", LOSS_NAMES[loss], ours, *size])
    header = ["recipe", "loss", "MNIST test accuracy, %", "seeds", "epochs"]
    note = "Affine jitter in training (`best`: elastic too); one model, one view."
    return {"mnist": Table("", header, rows, note), "sprint-lengths": _sprint_lengths(lab)}
