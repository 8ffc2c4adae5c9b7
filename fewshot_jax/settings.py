"""Every setting, as frozen dataclasses. Each field is a command-line flag; this imports no JAX."""

import re
from dataclasses import dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from fewshot_jax import memory
from fewshot_jax.errors import FewshotError

SiameseLoss = Literal[
    "cosine-softmax",
    "supcon",
    "prototypical",
    "triplet-hard",
    "triplet-semihard",
    "pair",
    "all-pairs",
    "contrastive",
    "all-pairs-contrastive",
    "hscore",
    "hscore-nested",
    "hscore-table",
    "soft-hgr",
]

MAX_STEPS = 20_000_000
_MAX_LAYERS, _MAX_CHANNELS, _MAX_KERNEL = 64, 8192, 32
_MAX_PAIRS_AN_EPOCH = _MAX_TRIAL_IMAGES = 200_000_000
_MAX_SOFT_HGR_VIEWS = 32  # Each pair of views is compiled on its own.


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def bounded(default: Any, low: float, high: float = 10**9) -> Any:
    """A field whose value, or each of whose values, must lie from `low` to `high`."""
    return field(default=default, metadata={"range": (low, high)})


@dataclass(frozen=True)
class Settings:
    """Checks bounds, and treats nested settings as one flat set of names."""

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if value is None or "range" not in each.metadata:
                continue
            low, high = each.metadata["range"]
            values = value if isinstance(value, tuple) else (value,)
            if not all(low <= x <= high for x in values):
                span = f"at least {low} and at most {high:,}"
                raise FewshotError(f"{flag(each.name)} must be {span}, not {value}.")

    def flat(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for each in fields(self):
            value = getattr(self, each.name)
            values |= value.flat() if isinstance(value, Settings) else {each.name: value}
        return values

    def but(self, **changes: Any) -> Self:
        """A copy with these fields changed, at whatever depth each one lives."""
        own = {each.name: getattr(self, each.name) for each in fields(self)}
        updated = {name: changes.pop(name) for name in own if name in changes}
        for name, value in (own | updated).items():
            if is_dataclass(value) and isinstance(value, Settings):
                inner = {key: changes.pop(key) for key in value.flat() if key in changes}
                updated[name] = value.but(**inner)
        return replace(self, **updated, **changes)


class Convolution(NamedTuple):
    channels: int
    kernel: int
    stride: int
    pool: bool


def _convolution(text: str) -> Convolution:
    match = re.fullmatch(r"([1-9]\d{0,99})x([1-9]\d{0,99})(?:s([1-9]))?(p?)", text)
    if not match:
        raise FewshotError(f"--layers takes entries such as 32x3, 32x3p or 32x5s2, not {text!r}.")
    if int(match[1]) > _MAX_CHANNELS or int(match[2]) > _MAX_KERNEL:
        raise FewshotError(
            f"--layers takes at most {_MAX_CHANNELS:,} channels and kernels of {_MAX_KERNEL}, "
            f"not {text}."
        )
    return Convolution(int(match[1]), int(match[2]), int(match[3] or 1), bool(match[4]))


@dataclass(frozen=True)
class Architecture(Settings):
    """The encoder."""

    layers: tuple[str, ...]
    """Convolutions as CHANNELSxKERNEL; add s2 for stride 2, and p to pool: 32x5s2 64x3p."""
    features: int = bounded(128, 1, 65_536)
    """Width of the embedding."""
    hidden: int = bounded(0, 0, 65_536)
    """Width of a dense layer before the embedding; 0 for none."""
    padding: Literal["same", "valid"] = "same"
    """Padding of the convolutions."""
    batch_norm: bool = True
    """Batch norm before each ReLU."""
    dropout: float = bounded(0.0, 0, 0.99)
    """Dropout after the convolutions."""
    output: Literal["linear", "norm", "sigmoid"] = "linear"
    """What follows the last dense layer; norm is batch norm."""
    initializer: Literal["glorot", "small-output", "he", "koch"] = "glorot"
    """Initial weights."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.layers) > _MAX_LAYERS:
            raise FewshotError(f"--layers takes at most {_MAX_LAYERS}, not {len(self.layers)}.")
        self.convolutions  # noqa: B018  (parsing checks them)

    @property
    def convolutions(self) -> list[Convolution]:
        return [_convolution(text) for text in self.layers]


@dataclass(frozen=True)
class Preprocessing(Settings):
    """How an image becomes the encoder's input."""

    size: int = bounded(28, 4, 512)
    """Side of the square input, in pixels."""
    channels: Literal[1, 3] = 1
    """1 for grey, 3 for colour."""
    framing: Literal["pixels", "strokes", "digits"] = "pixels"
    """pixels only resizes; strokes redraws the ink in one pen, and digits in MNIST's style."""
    white: float | None = bounded(None, 1e-30)
    """The stored value that is white, in images that are not 8-bit. Found from the data."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.framing != "pixels" and self.channels != 1:
            raise FewshotError(f"--framing {self.framing} is grey: it needs --channels 1.")


@dataclass(frozen=True)
class Augmentation(Settings):
    """Random changes to training images."""

    rotation: float = bounded(0.0, 0, 180)
    """Largest rotation, in degrees."""
    shear: float = bounded(0.0, 0, 0.9)
    """Largest shear along each axis."""
    zoom: float = bounded(0.0, 0, 0.9)
    """Largest relative change of scale along each axis."""
    shift: float = bounded(0.0, 0, 1)
    """Largest shift, as a share of the side."""
    elastic: float = bounded(0.0, 0, 1)
    """Largest smooth local displacement, as a share of the side."""
    flip: bool = False
    """Mirror half of the images, keeping their class."""
    chance: float = bounded(1.0, 0, 1)
    """Probability of each affine change."""


@dataclass(frozen=True)
class Optimization(Settings):
    """The optimiser and its schedule."""

    optimizer: Literal["adamw", "muon", "sgd", "adam", "adadelta"] = "adamw"
    """adamw and muon warm up and then decay to zero; sgd and adam decay in steps."""
    learning_rate: float = bounded(1e-3, 1e-12)
    """Peak or initial rate."""
    weight_decay: float = bounded(0.0, 0)
    """Decoupled decay, for adamw and muon."""
    warmup: float = bounded(0.1, 0, 0.9)
    """Share of the steps spent warming up, for adamw and muon."""
    momentum: float = bounded(0.9, 0, 0.999)
    """Final momentum for sgd; the decay of the averaged gradient for adamw, muon and adam."""
    period: int = bounded(5000, 1)
    """Steps between changes of the rate and momentum, for sgd and adam."""
    conv_penalty: float = bounded(0.0, 0)
    """L2 penalty on the convolutions, for sgd and adam."""
    dense_penalty: float = bounded(0.0, 0)
    """L2 penalty on the last dense layer, for sgd and adam."""
    layerwise: tuple[tuple[str, float, float, float], ...] = ()
    """For sgd: LAYER RATE MOMENTUM PENALTY, repeated. Layers: conv1, conv2, ..., output, head."""


@dataclass(frozen=True)
class Recipe(Settings):
    """What both kinds of training share."""

    architecture: Architecture
    preprocessing: Preprocessing = Preprocessing()
    augmentation: Augmentation = Augmentation()
    optimization: Optimization = Optimization()
    batch_size: int = bounded(128, 2, 131_072)
    """Images a step, over all devices."""
    seed: int = bounded(0, 0, 2**31 - 1)
    """Seed of the weights, batches and augmentation."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """Type of the products; weights and losses stay float32."""
    validate_every: int = bounded(0, 0)
    """Steps between validations; 0 for the end only."""
    keep_best: bool = False
    """Keep the weights of the best validation, not the last."""
    init: str | None = None
    """A saved model whose encoder to fine-tune, or 'shipped'."""

    def __post_init__(self) -> None:
        super().__post_init__()
        memory.require(self.flat(), self.architecture.convolutions)


@dataclass(frozen=True)
class MCRRecipe(Recipe):
    """Maximal correlation regression, and its log-loss baseline."""

    loss: Literal["both", "hscore", "logloss"] = "both"
    """Which models to train."""
    epochs: float = bounded(1.0, 1e-6, MAX_STEPS)
    """Passes over the training images."""
    steps: int | None = bounded(None, 1, MAX_STEPS)
    """Training steps, in place of --epochs."""
    center: bool = True
    """Centre the H-score's second moments."""
    nested: bool = False
    """Use the nested H-score, which orders the features."""
    label_table: Literal["closed-form", "learned"] = "closed-form"
    """Predict with the best g for the trained features, or with the g that training found."""
    holdout: int = bounded(0, 0)
    """Training images to hold out; results are then on these, and the test set is not read."""
    samples: int | None = bounded(None, 2)
    """Train on only this many images."""


@dataclass(frozen=True)
class SiameseRecipe(Recipe):
    """A one-shot encoder."""

    loss: SiameseLoss = "cosine-softmax"
    """The training loss."""
    steps: int = bounded(1000, 1, MAX_STEPS)
    """Training steps."""
    head: Literal["cosine", "l2", "l1"] = "cosine"
    """How embeddings are compared; l1 and l2 are learned, by the pair and all-pairs losses."""
    margin: float | None = bounded(None, 0)
    """The loss's margin; by default the loss's own."""
    scale: float | None = bounded(None, 1e-3)
    """Factor on the cosines; by default the loss's own."""
    examples: int = bounded(2, 1, 1024)
    """Images of each class in a batch."""
    alphabets: int = bounded(0, 0)
    """Draw each batch from this many alphabets, for harder negatives; 0 for all."""
    composites: int = bounded(0, 0, 32)
    """For ink: extra classes for each class, made by joining part of it to part of another."""
    orientations: Literal[1, 8] = 1
    """8 makes each rotation and mirror image of a class a class of its own."""
    views: Literal[1, 8] = 1
    """Orientations of an image whose embeddings are joined at test time."""
    whiten: float = bounded(0.0, 0, 0.999)
    """After training, how far to even out the within-class variance of the embedding."""
    pairs: int | None = bounded(None, 2, 20_000_000)
    """For the pair losses: how many pairs; by default all of classmates and as many others."""
    copies: int | None = bounded(None, 0, 1000)
    """For the pair losses: fixed augmented copies of each pair; by default a new one each time."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head != "cosine" and self.loss not in ("pair", "all-pairs"):
            raise FewshotError(f"--head {self.head} is learned by --loss pair or all-pairs only.")
        if self.head != "cosine" and (self.views != 1 or self.whiten):
            raise FewshotError(f"--head {self.head} needs --views 1 and --whiten 0.")
        if self.loss == "soft-hgr" and self.examples > _MAX_SOFT_HGR_VIEWS:
            raise FewshotError(f"--loss soft-hgr takes --examples {_MAX_SOFT_HGR_VIEWS} at most.")
        # By default there are at most two million.
        if (self.pairs or 2_000_000) * (1 + (self.copies or 0)) > _MAX_PAIRS_AN_EPOCH:
            raise FewshotError(
                f"--pairs and --copies may make {_MAX_PAIRS_AN_EPOCH:,} pairs in all. Lower one."
            )


@dataclass(frozen=True)
class Evaluation(Settings):
    """The sampled trials."""

    ways: int | None = bounded(None, 2, 1000)
    """Classes a trial; by default 20, or all of them where there are fewer."""
    shots: int = bounded(1, 1)
    """Support images a class."""
    trials: int = bounded(10_000, 1, 200_000)
    """Trials behind each figure."""
    views: Literal[1, 8] | None = None
    """Orientations of an image to embed; by default the model's own."""
    seed: int = bounded(0, 0, 2**64 - 1)
    """Seed of the trials."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.trials * (self.ways or 20) * self.shots > _MAX_TRIAL_IMAGES:
            raise FewshotError(
                f"--trials × --ways × --shots must be at most {_MAX_TRIAL_IMAGES:,}."
            )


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


@dataclass(frozen=True)
class Cluster(Settings):
    """Training across hosts. Nothing is contacted unless one of these is given."""

    distributed: bool = False
    """Find the other hosts from the environment of Slurm, Open MPI or a TPU pod."""
    coordinator: str | None = None
    """HOST:PORT of process 0, where no such environment names it."""
    processes: int | None = bounded(None, 1)
    """Number of processes, with --coordinator."""
    process_id: int | None = bounded(None, 0)
    """This one's number, from 0, with --coordinator."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if (
            len({value is None for value in (self.coordinator, self.processes, self.process_id)})
            > 1
        ):
            raise FewshotError("--coordinator, --processes and --process-id go together.")
        if self.processes and (self.process_id or 0) >= self.processes:
            raise FewshotError(f"--process-id must be below --processes {self.processes}.")


@dataclass(frozen=True)
class Answers(Settings):
    """What `predict` says of each image."""

    format: Literal["table", "json", "csv"] = "table"
    """json is one object a line."""
    false_accept_rate: float | None = bounded(None, 1e-6, 0.99)
    """How often an image of no class may be called known; 0.05 by default."""
    runners_up: int = bounded(2, 0)
    """How many other classes to list."""
    sheet: Path | None = None
    """Also write an .html contact sheet of each image beside its nearest examples."""
    model: Path | None = None
    """Refuse a gallery that this model did not make."""
