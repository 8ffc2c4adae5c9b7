"""Both losses against the feature width k."""

from experiments.lab import Lab, Outputs
from experiments.mcr.sweep import sweep


def build(lab: Lab) -> Outputs:
    return sweep(lab, "features", "feature width k", (1, 2, 4, 9, 32, 128))
