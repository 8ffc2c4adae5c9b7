"""Why the `small` scale departs from Koch's initial weights and rate."""

from experiments import koch
from experiments.lab import Lab, Outputs, accuracy
from fewshot_jax.reporting.tables import Table

INITIALIZERS = {"koch": "Koch's normals", "he": "He"}
RATES = (1e-3, 2e-2)


def build(lab: Lab) -> Outputs:
    if lab.scale == "full":
        return {}

    def cell(initializer: str, rate: float) -> str:
        recipe = koch.shortened(lab, initializer=initializer, learning_rate=rate)
        run = lab.run(f"koch-small-start-{initializer}-{rate:g}", recipe, "omniglot")
        return accuracy([run] if run else [], *koch.VALIDATION)

    rows = [[name, *(cell(each, rate) for rate in RATES)] for each, name in INITIALIZERS.items()]
    header = ["initial weights", *(f"rate {rate:g}" for rate in RATES)]
    note = (
        f"Scale `small`, cut to {koch.shortened(lab).steps:,} steps; {koch.ONE_SEED}. "
        "20-way within-alphabet accuracy on validation, %."
    )
    return {"koch-small-start": Table("", header, rows, note)}
