"""What people use for photographs: DINOv2 from transformers, and a linear layer on its features."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from experiments.bench import worker

_MODEL, _BATCH, _CLASSES = "facebook/dinov2-small", 8, 40
_MEAN, _DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


def _pixels(path: Path) -> np.ndarray:
    """The model's own processor, without the time to import it, and decoding at reduced size."""
    image: Image.Image = Image.open(path)
    image.draft(None, (256, 256))
    side = 0.875 * min(image.size)
    left, top = (image.width - side) / 2, (image.height - side) / 2
    image = image.resize((224, 224), Image.Resampling.BICUBIC, (left, top, left + side, top + side))
    return ((np.asarray(image.convert("RGB"), np.float32) / 255 - _MEAN) / _DEVIATION).transpose(
        2, 0, 1
    )


def _torch_model() -> Any:
    import torch
    from transformers import Dinov2Model

    torch.set_grad_enabled(False)
    return Dinov2Model.from_pretrained(_MODEL, local_files_only=True).eval()


def to_onnx(path: str) -> dict[str, Any]:
    import torch

    shapes = ({0: torch.export.Dim.DYNAMIC},)
    torch.onnx.export(_torch_model(), (torch.zeros(2, 3, 224, 224),), path, dynamic_shapes=shapes)
    return {}


def predict(folder: str, engine: str) -> dict[str, Any]:
    """`engine` is a PyTorch type, or an ONNX file. Timed from outside."""
    if engine.endswith(".onnx"):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = len(os.sched_getaffinity(0))
        session = onnxruntime.InferenceSession(engine, options)

        def embed(x: np.ndarray) -> np.ndarray:
            return session.run(None, {session.get_inputs()[0].name: x})[1]
    else:
        import torch

        model = _torch_model().to(dtype := getattr(torch, engine))

        def embed(x: np.ndarray) -> np.ndarray:
            return model(torch.from_numpy(x).to(dtype)).pooler_output.float().numpy()

    files, weights = (
        sorted(Path(folder).iterdir()),
        np.random.default_rng(0).random((384, _CLASSES)),
    )
    for start in range(0, len(files), _BATCH):
        features = embed(np.stack([_pixels(file) for file in files[start : start + _BATCH]]))
        print((features @ weights).argmax(1).tolist())
    return {}


if __name__ == "__main__":
    worker.serve({"predict": predict, "to_onnx": to_onnx})
