"""The shipped encoder's own figures, for its model card."""

import tempfile

from experiments import dependence
from experiments.lab import Lab, Outputs
from experiments.oneshot import measures
from fewshot_jax import load_model
from fewshot_jax.reporting.plots import line_plot, ways_panels
from fewshot_jax.reporting.tables import oneshot_tables


def behaviour() -> list[float]:
    """The same figures, on a toy data set."""
    with tempfile.TemporaryDirectory() as scratch:
        found = measures.evaluation(load_model(), dependence.scribbles(scratch))
    [pairs], [galleries] = found["verification"].values(), found["open_set"].values()
    rates = "auroc", "calibration_error", "true_accept_rate", "false_accept_rate"
    return [
        *(cell["mean"] for cell in found["by_ways"]["12"]["unstructured"].values()),
        pairs["accuracy"]["mean"],
        pairs["auroc"],
        *(galleries[name] for name in rates),
    ]


def build(lab: Lab) -> Outputs:
    model = load_model()
    found = lab.stored("shipped", model.fingerprint, lambda: measures.evaluation(model), behaviour)
    if not found:
        return {}
    names = ("official", "splits", "ways", "unknown")
    tables: Outputs = {
        f"shipped-{name}": table for name, table in zip(names, oneshot_tables(found), strict=True)
    }
    return tables | {"shipped-ways-plot": line_plot(ways_panels(found["by_ways"]))}
