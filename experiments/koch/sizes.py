"""Training sets of 30k, 90k and 150k pairs, plain and with eight affine copies of each."""

from experiments import koch
from experiments.lab import Lab, Outputs, accuracy
from fewshot_jax.recipes import KOCH_AFFINE
from fewshot_jax.reporting.tables import Table

KOCH_VERIFICATION = {
    (30_000, 0): "90.6",
    (90_000, 0): "91.5",
    (150_000, 0): "91.6",
    (30_000, 8): "91.9",
    (90_000, 8): "93.2",
    (150_000, 8): "93.4",
}


def build(lab: Lab) -> Outputs:
    rows, recipe = [], koch.recipe(lab)
    for (pairs, copies), theirs in KOCH_VERIFICATION.items():
        total, affine = pairs * (1 + copies), KOCH_AFFINE.flat() if copies else {}
        runs = koch.varied(lab, f"pairs{total}", pairs=pairs, copies=copies, **affine)
        epochs = f"{recipe.steps * recipe.batch_size / 2 / total:.1f}"
        ours = [
            accuracy(runs, key) for key in ("eval10 within-alphabet", "official", "verification")
        ]
        rows.append([f"{total // 1000:,}k", "affine" if copies else "plain", epochs, *ours, theirs])
    header = [
        "pairs",
        "copies",
        "epochs",
        "20-way within-alphabet",
        "official runs",
        "verification",
        "Koch's verification",
    ]
    note = (
        f"{koch.note(lab)} Accuracy in %, on eval10; verification is on balanced "
        "within-alphabet pairs."
    )
    return {"koch-sizes": Table("", header, rows, note)}
