"""Both losses against the number of training samples."""

from experiments.lab import Lab, Outputs
from experiments.mcr.sweep import sweep


def build(lab: Lab) -> Outputs:
    return sweep(lab, "samples", "training samples", (100, 300, 1000, 3000, 10_000, 60_000))
