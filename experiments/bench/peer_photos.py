"""What people use for photographs: DINOv2 from transformers, and a linear layer on its features."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from experiments.bench import worker

_MODEL, _BATCH, _CLASSES = "facebook/dinov2-small", 8, 40
_MEAN, _DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


def centre_crop(path: str | Path) -> np.ndarray:
    """The model's own processor, without the time to import it, and decoding at reduced size."""
    image: Image.Image = Image.open(path)
    image.draft(None, (256, 256))
    side = 0.875 * min(image.size)
    left, top = (image.width - side) / 2, (image.height - side) / 2
    image = image.resize((224, 224), Image.Resampling.BICUBIC, (left, top, left + side, top + side))
    return np.asarray(image.convert("RGB"))


def _torch_model() -> Any:
    import torch
    from transformers import Dinov2Model

    torch.set_grad_enabled(False)
    return Dinov2Model.from_pretrained(_MODEL, local_files_only=True).eval()


def to_onnx(folder: str) -> dict[str, Any]:
    """Write float32.onnx, and int8.onnx by ONNX Runtime's dynamic quantisation."""
    import onnx
    import torch
    from onnxruntime.quantization import quantize_dynamic

    shapes, path = ({0: torch.export.Dim.DYNAMIC},), f"{folder}/float32.onnx"
    torch.onnx.export(_torch_model(), (torch.zeros(2, 3, 224, 224),), path, dynamic_shapes=shapes)
    quantize_dynamic(onnx.load(path), f"{folder}/int8.onnx", ["MatMul"], per_channel=True)
    return {}


def _session(file: str) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    return onnxruntime.InferenceSession(file, options)


def _class_tokens(files: Sequence[str | Path], engine: str) -> Iterator[np.ndarray]:
    """Batch by batch. `engine` is a PyTorch type, or an ONNX file."""
    if engine.endswith(".onnx"):
        session = _session(engine)

        def run(x: np.ndarray) -> np.ndarray:
            return session.run(None, {session.get_inputs()[0].name: x})[1]
    else:
        import torch

        model = _torch_model().to(dtype := getattr(torch, engine))

        def run(x: np.ndarray) -> np.ndarray:
            return model(torch.from_numpy(x).to(dtype)).pooler_output.float().numpy()

    for start in range(0, len(files), _BATCH):
        pixels = np.stack([centre_crop(file) for file in files[start : start + _BATCH]])
        yield run(((pixels / np.float32(255) - _MEAN) / _DEVIATION).transpose(0, 3, 1, 2))


def embed(files: list[str], engine: str, out: str) -> dict[str, Any]:
    np.save(out, np.concatenate(list(_class_tokens(files, engine))))
    return {}


def predict(folder: str, engine: str) -> dict[str, Any]:
    """Timed from outside."""
    weights = np.random.default_rng(0).random((384, _CLASSES))
    for features in _class_tokens(sorted(Path(folder).iterdir()), engine):
        print((features @ weights).argmax(1).tolist())
    return {}


def answer(file: str, folder: str) -> dict[str, Any]:
    """Run a gallery that we exported, as the manual says to. Timed from outside."""
    session = _session(file)
    side = int(session.get_modelmeta().custom_metadata_map["size"])
    for path in Path(folder).iterdir():
        pixels = np.asarray(Image.open(path).convert("RGB").resize((side, side)))
        print(session.run(["label", "known"], {"inputs": pixels[None]}))
    return {}


if __name__ == "__main__":
    worker.serve({each.__name__: each for each in (predict, embed, answer, to_onnx)})
