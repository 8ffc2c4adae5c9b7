"""DINOv2 weights, from the Hugging Face hub or a folder, as a `ViT`'s parameters."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from fewshot_jax._runtime.terminal import log
from fewshot_jax.errors import FewshotError
from fewshot_jax.models.vit import ViT

DEFAULT = "facebook/dinov2-small"
DEFAULT_SHA256 = "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1"
FILES = ("config.json", "model.safetensors")
_MEAN, _DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


class Reference(NamedTuple):
    """How a file names weights that it does not hold."""

    name: str  # a hub id, or a folder
    sha256: str


def is_folder(path: Path) -> bool:
    """Whether this holds a model in the hub's form. A run's folder has the same two file names."""
    try:
        return "model_type" in json.loads((path / FILES[0]).read_bytes())
    except (OSError, ValueError, TypeError):
        return False


def _own_copy(name: str) -> Path:
    import platformdirs

    return Path(
        os.environ.get("FEWSHOT_MODELS") or platformdirs.user_data_path("fewshot-jax"), name
    )


def _locate(name: str) -> list[Path]:
    """A folder, the user's own copy, the hub's cache, or else a download."""
    for folder in (Path(name), _own_copy(name)):
        if all((folder / file).is_file() for file in FILES):
            return [folder / file for file in FILES]
    if Path(name).is_absolute():
        raise FewshotError(
            f"The pretrained weights that were in {name} are not there now. Put "
            f"{' and '.join(FILES)} back."
        )
    import huggingface_hub

    cached = [huggingface_hub.try_to_load_from_cache(name, file) for file in FILES]
    if all(isinstance(path, str) for path in cached):
        return [Path(str(path)) for path in cached]
    try:
        config = Path(huggingface_hub.hf_hub_download(name, FILES[0]))
        _network(config)  # Refuse another kind of model before fetching its weights.
        log.info(f"Downloading {name}, once.")
        return [config, Path(huggingface_hub.hf_hub_download(name, FILES[1]))]
    except FewshotError:
        raise
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        urls = "".join(f"\n  https://huggingface.co/{name}/resolve/main/{file}" for file in FILES)
        raise FewshotError(
            f"There is no copy of {name} here, and it cannot be downloaded "
            f"({type(error).__name__}). Put these files in {_own_copy(name)}:{urls}"
        ) from error


def _network(path: Path) -> ViT:
    config = json.loads(path.read_bytes())
    if not str(config.get("model_type")).startswith("dinov2") or config.get("use_swiglu_ffn"):
        raise FewshotError(
            f"{path} describes a {config.get('model_type')} model that cannot be loaded: only "
            "DINOv2 small, base and large can, with or without registers."
        )
    return ViT(
        width=config["hidden_size"],
        depth=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        hidden=int(config["mlp_ratio"] * config["hidden_size"]),
        patch=config["patch_size"],
        grid=config["image_size"] // config["patch_size"],
        registers=config.get("num_register_tokens", 0),
        epsilon=config["layer_norm_eps"],
    )


def _block(get: Any, heads: int) -> dict[str, Any]:
    def after(norm: str, layer: str, factor: float = 1) -> dict[str, np.ndarray]:
        weight = get(f"{layer}.weight")
        bias = (get(f"{layer}.bias") + weight @ get(f"{norm}.bias")) * factor
        return {"kernel": (weight * (get(f"{norm}.weight") * factor)).T, "bias": bias}

    def before(scale: str, layer: str, shift: Any = None) -> dict[str, np.ndarray]:
        weight, factor = get(f"{layer}.weight"), get(f"{scale}.lambda1")
        bias = get(f"{layer}.bias") + (0 if shift is None else weight @ shift)
        return {"kernel": (weight * factor[:, None]).T, "bias": bias * factor}

    key, value = (after("norm1", f"attention.attention.{name}") for name in ("key", "value"))
    return {
        "query": after("norm1", "attention.attention.query", (len(key["bias"]) / heads) ** -0.5),
        "key": {"kernel": key["kernel"]},
        "value": {"kernel": value["kernel"]},
        "mix": before("layer_scale1", "attention.output.dense", value["bias"]),
        "up": after("norm2", "mlp.fc1"),
        "down": before("layer_scale2", "mlp.fc2"),
    }


def _parameters(path: Path, network: ViT) -> dict[str, Any]:
    with safetensors.safe_open(path, "numpy") as file:
        # A model that was fine-tuned with a head keeps the backbone under a prefix.
        [prefix] = (
            k.removesuffix("embeddings.cls_token") for k in file.offset_keys() if "cls_token" in k
        )

        def get(name: str) -> np.ndarray:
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
            params[f"block{n}"] = _block(
                lambda name, n=n: get(f"encoder.layer.{n}.{name}"), network.heads
            )
    return params


def load(name: str, sha256: str | None = None) -> tuple[ViT, dict[str, Any], Reference]:
    """The network, its parameters, and how to find them again. The hash, if known, must match."""
    name = str(Path(name).resolve()) if is_folder(Path(name)) else name
    config, weights = _locate(name)
    with weights.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if found != (expected := sha256 or (DEFAULT_SHA256 if name == DEFAULT else found)):
        raise FewshotError(
            f"{weights.resolve()} is damaged, or is another version of {name}: its SHA-256 is "
            f"{found[:12]}…, not {expected[:12]}…. Delete it to download it again, or put the "
            "right one in its place."
        )
    try:
        network = _network(config)
        params = _parameters(weights, network)
    except FewshotError:
        raise
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise FewshotError(f"{weights.parent} holds no whole DINOv2 model ({error}).") from error
    return network, params, Reference(name, found)
