"""The README's table: the main figures of the other experiments, beside the published ones."""

from experiments.lab import Lab, Outputs, accuracy
from experiments.mcr import mnist, paper
from experiments.oneshot import omniglot
from fewshot_jax.reporting.tables import Table

_DIGITS = (
    f"the reference script claims 99.25, and gives {paper.REFERENCE_SCRIPT['hscore']} when run; "
    "SimpleNet 99.72"
)
OMNIGLOT = {
    "Omniglot, official runs": ("official", "Koch 92.0, people 95.5, ARC 98.5"),
    "20-way within-alphabet, eval10": ("eval10 within-alphabet", "the replication 78"),
    "20-way unstructured, eval10": ("eval10 unstructured", "the replication 89"),
}


def build(lab: Lab) -> Outputs:
    digits, characters = mnist.runs(lab), omniglot.runs(lab)
    cells = [
        accuracy(digits[name], "models", "hscore", "accuracy", digits=2)
        for name in ("fast", "best")
    ]
    rows = [["MNIST, H-score", *cells, _DIGITS]]
    for title, (key, published) in OMNIGLOT.items():
        rows.append(
            [title, *(accuracy(characters[name], key) for name in ("`fast`", "`best`")), published]
        )
    note = (
        "Means over seeds, with a 95% interval or both seeds. Ours use augmentation, and eight "
        "test-time views on Omniglot; the published settings differ. [Details](docs/results.md)."
    )
    return {"headline": Table("", ["accuracy, %", "`fast`", "`best`", "published"], rows, note)}
