"""What a recipe sets. Each field is a command-line flag."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from fewshot_jax._runtime.settings import Settings, bounded
from fewshot_jax.data.settings import Augmentation, Preprocessing
from fewshot_jax.errors import FewshotError
from fewshot_jax.models.settings import Architecture
from fewshot_jax.recipes import memory
from fewshot_jax.training.settings import MAX_STEPS

SiameseLoss = Literal[
    "cosine-softmax",
    "arcface",
    "proxy-anchor",
    "supcon",
    "multi-similarity",
    "prototypical",
    "mcr",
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

LEARN_CLASS_VECTORS = ("cosine-softmax", "arcface", "proxy-anchor", "hscore-table")
_NEED_LABELS = (*LEARN_CLASS_VECTORS, "pair", "contrastive")
_MAX_PAIRS_AN_EPOCH = _MAX_TRIAL_IMAGES = 200_000_000
_SOFT_HGR_EXAMPLES = 32  # Each pair of examples is compiled on its own.


@dataclass(frozen=True)
class Optimization(Settings):
    """The optimiser and its schedule."""

    optimizer: Literal["adamw", "muon", "muon-conv", "sgd", "adam", "adadelta"] = "adamw"
    """adamw and muon warm up and then decay to zero; sgd and adam decay in steps. muon-conv is
    muon with adamw for the dense layers."""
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
    """Type of the products on an accelerator; weights and losses stay float32."""
    validate_every: int = bounded(0, 0)
    """Steps between validations; 0 for the end only."""
    keep_best: bool = False
    """Keep the weights of the best validation, not the last."""
    init: str | None = None
    """A saved model whose encoder to fine-tune, or 'shipped'."""

    def __post_init__(self) -> None:
        super().__post_init__()
        memory.require(self)


@dataclass(frozen=True)
class MCRRecipe(Recipe):
    """Maximal correlation regression, and its log-loss baseline."""

    command: ClassVar[str] = "train-mcr"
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

    command: ClassVar[str] = "train-siamese"
    loss: SiameseLoss = "cosine-softmax"
    """The training loss."""
    steps: int = bounded(1000, 1, MAX_STEPS)
    """Training steps."""
    unlabelled: bool = False
    """Read no labels: an image's classmates are augmented copies of it."""
    projector: int = bounded(0, 0, 4096)
    """Compare images in this many dimensions, behind a layer that is then dropped; 0 for none."""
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
        if self.head != "cosine" and self.projector:
            raise FewshotError(f"--head {self.head} needs --projector 0.")
        needs_classes = self.whiten or self.composites or self.orientations > 1
        if self.unlabelled and (needs_classes or self.loss in _NEED_LABELS):
            raise FewshotError(
                "Without labels there is no --whiten, --composites or --orientations, and no "
                f"--loss {', '.join(_NEED_LABELS)}."
            )
        if self.loss == "soft-hgr" and self.examples > _SOFT_HGR_EXAMPLES:
            raise FewshotError(f"--loss soft-hgr takes --examples {_SOFT_HGR_EXAMPLES} at most.")
        # Without --pairs, the sampler makes at most two million.
        if (self.pairs or 2_000_000) * (1 + (self.copies or 0)) > _MAX_PAIRS_AN_EPOCH:
            raise FewshotError(
                f"--pairs and --copies may make {_MAX_PAIRS_AN_EPOCH:,} pairs in all. Lower one."
            )


@dataclass(frozen=True)
class BackboneRecipe(Settings):
    """A pretrained backbone, for photographs."""

    backbone: str = "facebook/dinov2-small"
    """A hub id of the DINOv2 family, or a folder with its config.json and model.safetensors."""
    whole: bool = True
    """Show it whole pictures. Otherwise it sees the middle square, as in runs of format 2."""
    blocks: int = bounded(0, 0, 64)
    """Last blocks of which a copy is tuned; 0 leaves all frozen."""
    steps: int = bounded(100, 1, MAX_STEPS)
    """Tuning steps."""
    batch_size: int = bounded(64, 4, 1024)
    """Images a step, over all devices."""
    learning_rate: float = bounded(4e-3, 1e-12)
    """Peak step, as a share of each array's size."""
    precision: Literal["fastest", "float32", "bfloat16", "int8"] = "fastest"
    """Type of the products. The fastest depends on the hardware and on JAX."""
    seed: int = bounded(0, 0, 2**31 - 1)
    """Seed of the batches."""


@dataclass(frozen=True)
class BackboneClassifier(BackboneRecipe):
    """A classifier on a pretrained backbone."""

    command: ClassVar[str] = "train-mcr"
    loss: Literal["both", "hscore", "logloss"] = "both"
    """Which models to train."""
    holdout: int = bounded(0, 0)
    """Training images to hold out; results are then on these, and the test set is not read."""
    samples: int | None = bounded(None, 2)
    """Train on only this many images."""


@dataclass(frozen=True)
class BackboneEncoder(BackboneRecipe):
    """A pretrained backbone, adapted to a domain."""

    command: ClassVar[str] = "train-siamese"
    loss: Literal["supcon", "hscore"] = "supcon"
    """The training loss."""


TrainingRecipe = MCRRecipe | SiameseRecipe | BackboneClassifier | BackboneEncoder


@dataclass(frozen=True)
class Evaluation(Settings):
    """The sampled trials."""

    ways: int | None = bounded(None, 2, 1000)
    """Classes a trial; by default 20, or all of them where there are fewer."""
    shots: int = bounded(1, 1)
    """Support images a class."""
    queries: int = bounded(1, 1, 1000)
    """Queries a class in each episode."""
    imbalance: float | None = bounded(None, 1e-3)
    """Share the queries out unevenly, by a Dirichlet law of this concentration; papers use 2."""
    head: Literal["prototypes", "matching", "ridge", "logistic", "mcr", "graph"] | None = None
    """How queries are named; by default by the mean of the model's own scores to each class."""
    trials: int = bounded(10_000, 1, 200_000)
    """Queries behind each figure."""
    episodes: int | None = bounded(None, 30, 200_000)
    """Episodes behind each figure, in place of --trials."""
    views: Literal[1, 8] | None = None
    """Orientations of an image to embed; by default the model's own."""
    seed: int = bounded(0, 0, 2**64 - 1)
    """Seed of the trials."""

    def trials_at(self, ways: int) -> int:
        return self.episodes * ways * self.queries if self.episodes else self.trials

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.trials_at(self.ways or 20) * (self.ways or 20) * self.shots > _MAX_TRIAL_IMAGES:
            raise FewshotError(
                f"--trials × --ways × --shots must be at most {_MAX_TRIAL_IMAGES:,}."
            )
