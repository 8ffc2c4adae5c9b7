"""The named recipes, and how the flags and the data choose one and change it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin, get_type_hints

from fewshot_jax._runtime.settings import flag
from fewshot_jax.data.settings import Augmentation, Preprocessing
from fewshot_jax.errors import FewshotError
from fewshot_jax.models.settings import Architecture
from fewshot_jax.recipes.settings import (
    BackboneClassifier,
    BackboneEncoder,
    BackboneRecipe,
    MCRRecipe,
    Optimization,
    Recipe,
    SiameseRecipe,
    TrainingRecipe,
)

if TYPE_CHECKING:
    from fewshot_jax.data.sources import Source
    from fewshot_jax.embedding.model import Model


_MCR_FAST = MCRRecipe(
    Architecture(("32x5p", "64x3p", "96x3"), 16, 128, "valid", initializer="small-output"),
    Preprocessing(28, 1, "digits"),
    Augmentation(rotation=8, shear=0.05, zoom=0.08, shift=0.05),
    Optimization("muon", 1e-2, weight_decay=0.05),
    epochs=3,
)
MCR = {
    "fast": _MCR_FAST,
    "sprint": _MCR_FAST.updated(
        layers=("24x5p", "48x3p", "64x3"),
        augmentation=Augmentation(rotation=5, zoom=0.05, shift=0.03),
        epochs=0.5,
        learning_rate=2e-2,
    ),
    "best": _MCR_FAST.updated(
        layers=("32x5p", "64x3", "64x3p", "128x3", "128x3p"),
        padding="same",
        rotation=12,
        zoom=0.12,
        elastic=0.04,
        epochs=15,
    ),
    "paper": MCRRecipe(
        Architecture(("32x3", "64x3p"), 128, padding="valid", batch_norm=False, dropout=0.25),
        optimization=Optimization("adadelta", 1.0),
        epochs=12,
        center=False,
        label_table="learned",
    ),
}

_SIAMESE_FAST = SiameseRecipe(
    Architecture(("32x5p", "64x3p", "96x3", "128x3p", "128x3"), 192, output="norm"),
    Preprocessing(32, 1, "strokes"),
    Augmentation(rotation=8, shear=0.1, zoom=0.1, shift=0.05, elastic=0.03),
    Optimization("muon", 7e-3, weight_decay=0.2),
    loss="supcon",
    alphabets=4,
    orientations=8,
    views=8,
    whiten=0.9,
    steps=2500,
    validate_every=500,
)
# The distortions of Koch's paper. The replication's never fire, so `koch` has none by default.
KOCH_AFFINE = Augmentation(rotation=10, shear=0.3, zoom=0.2, shift=2 / 105, chance=0.5)
_KOCH_NETWORK = Architecture(("64x10p", "128x7p", "128x4p", "256x4"), 4096, padding="valid")
SIAMESE = {
    "fast": _SIAMESE_FAST,
    "sprint": _SIAMESE_FAST.updated(
        layers=("24x5p", "48x3p", "64x3p"),
        features=96,
        size=24,
        augmentation=Augmentation(),
        learning_rate=5e-2,
        weight_decay=0.05,
        steps=250,
        validate_every=0,
    ),
    "best": _SIAMESE_FAST.updated(
        layers=("32x5p", "96x3p", "128x3", "128x3", "160x3p"), steps=7000, validate_every=1000
    ),
    "koch": SiameseRecipe(
        _KOCH_NETWORK.updated(batch_norm=False, output="sigmoid", initializer="koch"),
        Preprocessing(105),
        optimization=Optimization("sgd", 1e-3, period=5000, conv_penalty=2e-4, dense_penalty=1e-3),
        batch_size=64,
        loss="pair",
        head="l2",
        steps=500_000,
        validate_every=500,
        keep_best=True,
    ),
    "koch-hour": SiameseRecipe(
        _KOCH_NETWORK.updated(output="norm-sigmoid"),
        Preprocessing(105),
        KOCH_AFFINE,
        Optimization("muon-conv", 5e-3, weight_decay=0.1, warmup=0.05),
        batch_size=64,
        loss="all-pairs",
        head="l2",
        examples=4,
        alphabets=2,
        orientations=8,
        steps=2500,
        validate_every=500,
    ),
    "unlabelled": SiameseRecipe(
        Architecture(("24x5p", "48x3p", "64x3"), 64, 128, "valid", output="norm"),
        Preprocessing(28, 1, "digits"),
        Augmentation(rotation=15, shear=0.2, zoom=0.18, shift=0.1, elastic=0.08, tone=0.7),
        Optimization("muon", 1e-2, weight_decay=0.05, warmup=0.05),
        batch_size=256,
        loss="hscore",
        unlabelled=True,
        projector=16,
        scale=16,
        steps=3000,
    ),
}

BACKBONE_MCR = {"frozen": BackboneClassifier(), "finetune": BackboneClassifier(blocks=2)}
BACKBONE_SIAMESE = {"adapt": BackboneEncoder(blocks=2, steps=60)}
BY_COMMAND: dict[str, dict[str, Any]] = {
    "train-mcr": MCR | BACKBONE_MCR,
    "train-siamese": SIAMESE | BACKBONE_SIAMESE,
}
_FOR_PHOTOGRAPHS = {"train-mcr": "frozen", "train-siamese": "adapt"}

_STRONG_JITTER = Augmentation(rotation=5, shear=0.05, zoom=0.15, shift=0.1, tone=0.4)
# These repeat published work, so the data changes nothing in them but the channels.
_REFERENCES: tuple[Any, ...] = (MCR["paper"], SIAMESE["koch"], SIAMESE["koch-hour"])
_MIN_INK_SIDE = 20  # Smaller images have no strokes to trace.
_MAX_PHOTO_SIDE = 48
_MAX_SMALL_SIDE, _MAX_SMALL_PHOTOS = 64, 5000
_MIN_STEPS, _UNLABELLED_EPOCHS = 400, 100
_MAX_FEATURES = 512  # With 1,000 classes, twice as many gain one point, and are slow.


def _suits_a_backbone(source: "Source") -> bool:
    """Photographs do, unless they are tiny, or small and many enough to learn from scratch."""
    few = source.count <= _MAX_SMALL_PHOTOS and source.side >= _MIN_INK_SIDE
    return source.kind == "photo" and (source.side > _MAX_SMALL_SIDE or few)


def _for_photos(recipe: Recipe, source: "Source") -> Any:
    """Drop what suits only ink: redrawing, elastic jitter, and mirrored or joined classes."""
    size = min(max(source.side, 16), _MAX_PHOTO_SIDE)
    recipe = recipe.updated(
        preprocessing=Preprocessing(size, source.channels),
        augmentation=Augmentation(rotation=3, zoom=0.05, shift=0.05),
    )
    if isinstance(recipe, SiameseRecipe) and recipe.unlabelled:
        recipe = recipe.updated(augmentation=_STRONG_JITTER, features=128, projector=32, scale=32)
        return recipe if size >= _MIN_INK_SIDE else recipe.updated(padding="same")
    if isinstance(recipe, SiameseRecipe):
        return recipe.updated(orientations=1, views=1, composites=0)
    assert isinstance(recipe, MCRRecipe)
    layers = ("32x3p", "64x3", "64x3p", "96x3p")
    return recipe.updated(layers=layers, padding="same", epochs=2 * recipe.epochs)


def _for_classes(recipe: MCRRecipe, classes: int) -> Any:
    """The H-score gives each class a direction of its own, so it needs about as many features."""
    spec, width = recipe.architecture, min(1 << (classes - 1).bit_length(), _MAX_FEATURES)
    return recipe.updated(features=max(spec.features, width), hidden=max(spec.hidden, width))


def adapted[AnyRecipe: Recipe](
    recipe: AnyRecipe, source: "Source", init: "Model | None" = None
) -> AnyRecipe:
    """The recipe's defaults for this data, and for fine-tuning `init` if that is given."""
    if recipe in _REFERENCES:
        recipe = recipe.updated(channels=source.channels)
    else:
        if source.kind == "photo" or source.side < _MIN_INK_SIDE:
            recipe = _for_photos(recipe, source)
        if isinstance(recipe, MCRRecipe) and source.name != "mnist":
            batches = -(-source.count // recipe.batch_size)
            recipe = recipe.updated(epochs=max(recipe.epochs, _MIN_STEPS // batches))
            recipe = _for_classes(recipe, source.classes)
        if isinstance(recipe, SiameseRecipe) and recipe.unlabelled:
            steps = _UNLABELLED_EPOCHS * source.count * recipe.examples // recipe.batch_size
            recipe = recipe.updated(steps=min(max(steps, _MIN_STEPS), recipe.steps))
    if init is None:
        return recipe.updated(white=source.white)
    # Ink framing is part of what an encoder has learned, but makes nonsense of photographs.
    framing = init.preprocessing.framing if source.kind == "ink" else "pixels"
    recipe = recipe.updated(
        architecture=init.network.architecture,
        preprocessing=init.preprocessing.updated(framing=framing, white=source.white),
        learning_rate=recipe.optimization.learning_rate / 4,
    )
    return recipe.updated(steps=_MIN_STEPS) if isinstance(recipe, SiameseRecipe) else recipe


def _objection(recipe: TrainingRecipe, flags: Mapping[str, Any]) -> str:
    """Why the recipe cannot take these flags, or nothing if it can."""
    settings, types = recipe.flat(), get_type_hints(type(recipe))
    for name, value in flags.items():
        if name not in settings:
            return f"takes no {flag(name)}"
        if get_origin(types.get(name)) is Literal and value not in get_args(types[name]):
            choices = ", ".join(map(str, get_args(types[name])))
            return f"takes {flag(name)} {choices}, not {value}"
    return ""


def default_name(command: str, flags: Mapping[str, Any], source: "Source | None" = None) -> str:
    """The recipe for these flags and this data, where none is asked for."""
    named, pretrained = BY_COMMAND[command], _FOR_PHOTOGRAPHS[command]
    if flags.keys() & {"backbone", "blocks"}:
        return pretrained
    if source and _suits_a_backbone(source) and not _objection(named[pretrained], flags):
        tuning_flags = flags.keys() & {"steps", "learning_rate", "batch_size"}
        if named[pretrained].blocks or not tuning_flags:
            return pretrained
    unlabelled = flags.get("unlabelled") or (source and source.unlabelled)
    return "unlabelled" if unlabelled else "fast"


def resolve(
    command: str,
    name: str | None,
    flags: Mapping[str, Any],
    source: "Source",
    init: "Model | None" = None,
    earlier_defaults: Mapping[str, int] | None = None,
) -> TrainingRecipe:
    """The recipe to run: the named or default one, adapted to the data, then changed by `flags`."""
    # As flags, these also choose the kind of recipe that a resumed run began with.
    flags = {**(earlier_defaults or {}), **flags}
    name = name or default_name(command, flags, source)
    recipe = BY_COMMAND[command][name]
    if objection := _objection(recipe, flags):
        raise FewshotError(f"--recipe {name} {objection}. Its --help-all lists what it takes.")
    if not isinstance(recipe, BackboneRecipe):
        recipe = adapted(recipe, source, init)
    elif source.unlabelled:
        recipe = recipe.updated(loss="hscore")
    return recipe.updated(**flags)
