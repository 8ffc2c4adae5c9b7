"""The MNIST speed-run recipe in PyTorch, timed from outside as a whole process."""

from typing import Any

import numpy as np
import torch
from torch import nn

from experiments.bench import worker
from experiments.bench.torch_networks import DEVICE, as_input

_EPOCHS, _BATCH = 2, 256


def speedrun(data: str, seed: int) -> dict[str, Any]:
    torch.manual_seed(seed)
    arrays = {name: torch.tensor(array, device=DEVICE) for name, array in np.load(data).items()}
    x, test_x = ((as_input(arrays[name]) - 0.1307) / 0.3081 for name in ("train", "test"))
    network = nn.Sequential(
        *(nn.Conv2d(1, 24, 5), nn.MaxPool2d(2), nn.ReLU(True)),
        *(nn.Conv2d(24, 32, 3), nn.MaxPool2d(2), nn.ReLU(True)),
        *(nn.Flatten(), nn.Linear(800, 256), nn.ReLU(True), nn.Linear(256, 10)),
    ).to(DEVICE, memory_format=torch.channels_last)
    adam = torch.optim.Adam(network.parameters(), betas=(0.7, 0.9), fused=True)
    steps = _EPOCHS * -(-len(x) // _BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(adam, 0.01, steps, cycle_momentum=False)
    for _ in range(_EPOCHS):
        for rows in torch.randperm(len(x), device=DEVICE).split(_BATCH):
            nn.functional.cross_entropy(
                network(x[rows]), arrays["train_labels"][rows].long()
            ).backward()
            adam.step()
            adam.zero_grad()
            schedule.step()
    with torch.no_grad():
        answers = torch.cat([network(part).argmax(1) for part in test_x.split(500)])
    return {"value": (answers == arrays["test_labels"]).float().mean().item()}


if __name__ == "__main__":
    worker.serve({"speedrun": speedrun})
