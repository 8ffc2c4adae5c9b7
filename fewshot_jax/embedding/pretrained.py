"""DINOv2 weights, from the Hugging Face hub or a folder, as a `ViT`'s parameters."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from fewshot_jax._runtime.terminal import log
from fewshot_jax.errors import FewshotError, why_download_failed
from fewshot_jax.models.vit import ViT

DEFAULT = "facebook/dinov2-small"
DEFAULT_REVISION = "ed25f3a31f01632728cabb09d1542f84ab7b0056"
DEFAULT_SHA256 = "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1"
# Under any name, the default weights must come with the settings that they were trained with.
_CONFIG_SHA256_OF = {
    DEFAULT_SHA256: "192d21620210f2b5892d9b175a9f11731c14e2fc63497560d85a1221b27ee0eb"
}
_CONFIG, _WEIGHTS = "config.json", "model.safetensors"
_USUAL_FOLDERS = {"runs", "models", "checkpoints", "weights", "data", "out", "output", "outputs"}
_MEAN, _DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


class Reference(NamedTuple):
    """How a file names weights that it does not hold. Format 2 stored only the first two fields."""

    name: str  # a hub id, or a folder
    sha256: str  # of the weights
    config_sha256: str | None = None  # of the settings in config.json that change the features
    revision: str | None = None  # the hub's commit


def is_folder(path: Path) -> bool:
    """Whether this holds a model in the hub's form. A run's folder has the same two file names."""
    try:
        return "model_type" in json.loads((path / _CONFIG).read_bytes())
    except OSError, ValueError, TypeError:
        return False


def is_hub_id(name: str) -> bool:
    """Whether this is `owner/…dinov2…`, rather than a path, which must not be sent to the hub."""
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]*dinov2[\w.-]*", name, re.I) or Path(name).exists():
        return False
    owner = name.partition("/")[0]
    return owner == "facebook" or not (owner in _USUAL_FOLDERS or Path(owner).exists())


def _settings(path: Path) -> dict[str, Any]:
    """All of config.json that changes the features. What a `ViT` cannot compute is refused."""
    config = json.loads(path.read_bytes())
    supported = {
        "model_type": ("dinov2", "dinov2_with_registers"),
        "hidden_act": ("gelu", "gelu_python"),
        "use_swiglu_ffn": (False,),
        "num_channels": (3,),
    }
    for key, values in supported.items():
        if config.get(key, values[0]) not in values:
            raise FewshotError(
                f"{path} has {key} {config[key]}, not {values[0]}. Only DINOv2 small, base and "
                "large can be loaded, with or without registers."
            )
    return {
        "width": config["hidden_size"],
        "depth": config["num_hidden_layers"],
        "heads": config["num_attention_heads"],
        "hidden": int(config["mlp_ratio"] * config["hidden_size"]),
        "patch": config["patch_size"],
        "grid": config["image_size"] // config["patch_size"],
        "registers": config.get("num_register_tokens", 0),
        "epsilon": config["layer_norm_eps"],
        "qkv_bias": config.get("qkv_bias", True),
    }


def _own_copy(name: str) -> Path:
    import platformdirs

    root = os.environ.get("FEWSHOT_MODELS") or platformdirs.user_data_path("fewshot-jax")
    return Path(root, name)


def _download(name: str, revision: str) -> Path:
    from huggingface_hub import hf_hub_download

    def fetch(file: str, commit: str) -> Path:
        try:
            return Path(hf_hub_download(name, file, revision=commit))
        except Exception as error:  # The hub's client raises its HTTP library's errors too.
            base = f"https://huggingface.co/{name}/resolve/{commit}"
            raise FewshotError(
                f"There is no copy of {name} here, and its {file} cannot be downloaded "
                f"({why_download_failed(error)}). Put these files in {_own_copy(name)}:"
                f"\n  {base}/{_CONFIG}\n  {base}/{_WEIGHTS}"
            ) from error

    config = fetch(_CONFIG, revision)
    _settings(config)  # Refuse another kind of model before fetching its weights.
    if not config.with_name(_WEIGHTS).exists():
        log.info(f"Downloading {name}, once.")
    return fetch(_WEIGHTS, config.parent.name).parent


def _is_whole(folder: Path) -> bool:
    return (folder / _CONFIG).is_file() and (folder / _WEIGHTS).is_file()


def _copies(name: str, revision: str | None) -> Iterator[tuple[Path, str | None]]:
    """Folders to try, each with its commit: the user's own, or the hub's cache and a download."""
    own = _own_copy(name)  # For an absolute path, this is the path itself.
    if _is_whole(own):
        yield own, revision
        return
    if (own / f"{_WEIGHTS}.index.json").exists():
        raise FewshotError(
            f"The weights in {own} are in shards, and only one {_WEIGHTS} can be loaded. Save "
            'them again with `save_pretrained(folder, max_shard_size="10GB")`.'
        )
    if Path(name).is_absolute():
        raise FewshotError(
            f"The pretrained weights that were in {name} are not there now. It needs {_CONFIG} "
            f"and {_WEIGHTS}."
        )
    import huggingface_hub

    preferred = huggingface_hub.try_to_load_from_cache(name, _WEIGHTS, revision=revision)
    cache = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    snapshots = filter(_is_whole, sorted(cache.glob("snapshots/*")))
    for folder in sorted(snapshots, key=lambda each: str(each / _WEIGHTS) != preferred):
        yield folder, folder.name
    folder = _download(name, revision or "main")
    yield folder, folder.name


def _find(
    name: str, sha256: str | None, config_sha256: str | None, revision: str | None
) -> tuple[Path, Reference]:
    """The first copy that has these hashes, where they are known."""
    for folder, commit in _copies(name, revision):
        settings = json.dumps(_settings(folder / _CONFIG), sort_keys=True).encode()
        with (folder / _WEIGHTS).open("rb") as file:
            weights_hash = hashlib.file_digest(file, "sha256").hexdigest()
        found = Reference(name, weights_hash, hashlib.sha256(settings).hexdigest(), commit)
        if sha256 not in (None, found.sha256):
            wrong = folder / _WEIGHTS
        elif (config_sha256 or _CONFIG_SHA256_OF.get(found.sha256)) in (None, found.config_sha256):
            return folder, found
        else:
            wrong = folder / _CONFIG
    raise FewshotError(
        f"{wrong.resolve()} is damaged, or is another version of {name}'s {wrong.name}: its hash "
        "is not the expected one. Delete it to download it again, or put the right one there."
    )


def _block(get: Callable[[str], np.ndarray], heads: int) -> dict[str, Any]:
    """One block's parameters, with each norm and scale folded into the dense layer beside it."""

    def after_norm(norm: str, layer: str, factor: float = 1) -> dict[str, np.ndarray]:
        weight = get(f"{layer}.weight")
        bias = (get(f"{layer}.bias") + weight @ get(f"{norm}.bias")) * factor
        return {"kernel": (weight * (get(f"{norm}.weight") * factor)).T, "bias": bias}

    def before_scale(scale: str, layer: str, shift: Any = None) -> dict[str, np.ndarray]:
        weight, factor = get(f"{layer}.weight"), get(f"{scale}.lambda1")
        bias = get(f"{layer}.bias") + (0 if shift is None else weight @ shift)
        return {"kernel": (weight * factor[:, None]).T, "bias": bias * factor}

    key = after_norm("norm1", "attention.attention.key")
    value = after_norm("norm1", "attention.attention.value")
    head_width = len(key["bias"]) / heads
    return {
        "query": after_norm("norm1", "attention.attention.query", head_width**-0.5),
        "key": {"kernel": key["kernel"]},
        "value": {"kernel": value["kernel"]},
        "mix": before_scale("layer_scale1", "attention.output.dense", value["bias"]),
        "up": after_norm("norm2", "mlp.fc1"),
        "down": before_scale("layer_scale2", "mlp.fc2"),
    }


def _parameters(path: Path, network: ViT, qkv_bias: bool) -> dict[str, Any]:
    with safetensors.safe_open(path, "numpy") as file:
        # A model that was fine-tuned with a head keeps the backbone under a prefix.
        [prefix] = (
            k.removesuffix("embeddings.cls_token") for k in file.offset_keys() if "cls_token" in k
        )

        def get(*parts: str) -> np.ndarray:
            name = "".join(parts)
            if not qkv_bias and name.endswith(("query.bias", "key.bias", "value.bias")):
                return np.zeros(network.width, np.float32)
            return file.get_tensor(prefix + name).astype(np.float32, copy=False)

        positions = get("embeddings.position_embeddings")[0]
        first = [get("embeddings.cls_token")[0] + positions[:1]]
        first += [get("embeddings.register_tokens")[0]] if network.registers else []
        projection = "embeddings.patch_embeddings.projection"
        kernel = get(f"{projection}.weight").transpose(2, 3, 1, 0) / _DEVIATION[:, None]
        bias = get(f"{projection}.bias") - _MEAN @ kernel.sum((0, 1))
        params = {
            "patches": {"kernel": kernel.reshape(-1, network.width), "bias": bias},
            "positions": positions[1:].reshape(network.grid, network.grid, -1),
            "first_tokens": np.concatenate(first),
            "block_norm": {"scale": get("layernorm.weight"), "bias": get("layernorm.bias")},
        }
        for n in range(network.depth):
            params[f"block{n}"] = _block(partial(get, f"encoder.layer.{n}."), network.heads)
    return params


def load(
    name: str,
    sha256: str | None = None,
    config_sha256: str | None = None,
    revision: str | None = None,
) -> tuple[ViT, dict[str, Any], Reference]:
    """The network, its parameters, and how to find them again: `load(*reference)`."""
    if is_folder(Path(name)):
        name, revision = str(Path(name).resolve()), None
    elif name == DEFAULT and sha256 in (None, DEFAULT_SHA256):
        sha256, revision = DEFAULT_SHA256, DEFAULT_REVISION
    try:
        folder, reference = _find(name, sha256, config_sha256, revision)
        settings = _settings(folder / _CONFIG)
        qkv_bias = settings.pop("qkv_bias")
        network = ViT(**settings)
        return network, _parameters(folder / _WEIGHTS, network, qkv_bias), reference
    except FewshotError:
        raise
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise FewshotError(f"{name} holds no whole DINOv2 model ({error}).") from error
