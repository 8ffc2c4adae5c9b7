"""Where a run is kept, and how long it may be."""

from dataclasses import dataclass
from pathlib import Path

from fewshot_jax._runtime.settings import Settings, bounded

MAX_STEPS = 20_000_000


@dataclass(frozen=True)
class RunOptions(Settings):
    """Where a run is kept and how it is watched. None of these changes its result."""

    out: Path | None = None
    """The run's folder; by default a new one under runs/."""
    resume: bool = False
    """Go on with the run in --out, or this command's latest; with none there, start one."""
    checkpoint_every: int | None = bounded(None, 1)
    """Steps between checkpoints; by default about a minute's worth."""
    report: bool = True
    """Write report.html."""
    tensorboard: bool = False
    """Also write metrics for TensorBoard."""
    stream: bool = False
    """Read a tfds source or a folder batch by batch; automatic past 1 GB of pixels."""
