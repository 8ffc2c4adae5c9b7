"""What the sweeps over samples and width share: one small recipe, a table and a plot."""

from experiments.lab import Lab, Outputs, accuracy, over_seeds
from fewshot_jax.data.settings import Augmentation
from fewshot_jax.recipes import MCR
from fewshot_jax.reporting.plots import Panel, line_plot
from fewshot_jax.reporting.tables import LOSS_NAMES, Table

# Without augmentation, so that the number of samples means what it says.
RECIPE = MCR["sprint"].updated(
    augmentation=Augmentation(), epochs=1, steps=469, learning_rate=1.2e-2, features=10
)


def sweep(lab: Lab, setting: str, label: str, grid: tuple[int, ...]) -> Outputs:
    runs = {
        x: lab.seeds(f"{setting}-{x}", 3, RECIPE.updated(**{setting: x}), "mnist")
        for x in lab.some(grid)
    }
    rows = [
        [f"{x:,}", *(accuracy(found, "models", loss, "accuracy", digits=2) for loss in LOSS_NAMES)]
        for x, found in runs.items()
    ]
    lines = {
        name: over_seeds(runs, "models", loss, "accuracy") for loss, name in LOSS_NAMES.items()
    }
    errors = {name: line._replace(y=[100 - y for y in line.y]) for name, line in lines.items()}
    note = (
        f"MNIST test accuracy, %. The `sprint` network, {RECIPE.steps} steps, no augmentation, "
        "3 seeds."
    )
    return {
        f"mcr-{setting}": Table("", [label, *LOSS_NAMES.values()], rows, note),
        f"mcr-{setting}-plot": line_plot([Panel(label, "MNIST test error, %", errors, True, True)]),
    }
