"""PyTorch's and pytorch-metric-learning's side of the benchmark."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from experiments.bench import worker
from experiments.bench.torch_networks import DEVICE, Muon, as_input, augment, encoder


def hscore(f: Tensor, g: Tensor, center: bool = True) -> Tensor:
    n, fc, gc = len(f), f - f.mean(0), g - g.mean(0)
    f, g = (fc, gc) if center else (f, g)
    overlap = (f @ g.T).square() if f.shape[1] > n else (f.T @ f) * (g.T @ g)
    return (fc * gc).sum() / n - overlap.sum() / (2 * (n - 1) ** 2)


def _wait() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def step(name: str, **changes: Any) -> dict[str, Any]:
    recipe = worker.recipe(name, **changes)
    size, side, half = recipe.batch_size, recipe.preprocessing.size, recipe.precision == "bfloat16"
    network, images = (
        encoder(recipe.architecture, side),
        torch.tensor(worker.pixels(1280, side), device=DEVICE),
    )
    head = torch.nn.Linear(*((10, 128) if name == "paper" else (1, 1)), device=DEVICE)
    params = [*network.parameters(), *head.parameters()]
    places = torch.arange(size, device=DEVICE)
    optimizers: list[Any]
    if name == "paper":
        optimizers = [torch.optim.Adadelta(params, 1.0, 0.95, 1e-7, foreach=True)]
    elif name == "koch":
        optimizers = [torch.optim.SGD(params, 1e-3, 0.5, weight_decay=4e-4, fused=True)]
    else:
        muon = Muon([p for p in network.parameters() if p.ndim > 1], {})
        optimizers = [muon, torch.optim.AdamW([p for p in params if p.ndim == 1], fused=True)]

    def objective(x: Tensor) -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, half):
            f = network(x).float()
        if name == "paper":
            return -hscore(f, head(F.one_hot(places % 10).float()), center=False)
        if name == "koch":
            logits = head((f[: size // 2] - f[size // 2 :]).square().sum(1, keepdim=True))[:, 0]
            return F.binary_cross_entropy_with_logits(logits, (places[: size // 2] % 2).float())
        unit = F.normalize(f)
        logits = 20 * unit @ unit.T - 1e9 * torch.eye(size, device=DEVICE)
        return F.cross_entropy(logits, places.roll(size // 2))

    loss = torch.compile(objective, mode="reduce-overhead") if DEVICE == "cuda" else objective
    steps = 50 if DEVICE == "cuda" else 1

    def work() -> None:
        for _ in range(steps):
            x = as_input(images[torch.randint(len(images), (size,), device=DEVICE)])
            loss(x if name in ("paper", "koch") else augment(recipe.augmentation, x)).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        _wait()

    return worker.timed(work, steps)


def own(name: str) -> dict[str, Any]:
    shape, size = worker.OWN_NETWORKS[name]
    x, y = (torch.tensor(each, device=DEVICE) for each in worker.labelled_rows(shape))
    width = 1024 if name == "wide MLP" else 256
    layers = [nn.Linear(shape[0], width), nn.ReLU(True), nn.Linear(width, width), nn.ReLU(True)]
    if name == "CNN":
        x, width, layers = x.permute(0, 3, 1, 2), 2048, []
        for before, after in ((3, 32), (32, 64), (64, 128)):
            layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after)]
            layers += [nn.ReLU(True), nn.MaxPool2d(2)]
    network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(width, 10))
    network.to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)

    def work() -> None:
        rows = torch.randint(len(x), (size,), device=DEVICE)
        F.cross_entropy(network(x[rows]), y[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
        _wait()

    return worker.timed(work)


def halves(data: str, seed: int) -> dict[str, Any]:
    """cca-zoo's deep CCA, for the epochs after which its held-out figure stops rising."""
    import lightning.pytorch as pl
    import numpy as np
    from cca_zoo.deep import DCCA

    def views(split: str) -> list[Tensor]:
        return [x.flatten(1) / 255 for x in torch.tensor(np.load(data)[split]).chunk(2, 2)]

    def tower() -> nn.Module:
        hidden = nn.Linear(392, 512), nn.ReLU(True), nn.Linear(512, 256), nn.ReLU(True)
        return nn.Sequential(*hidden, nn.Linear(256, 50))

    torch.manual_seed(seed)
    training, test, model = views("train"), views("test"), DCCA(50, [tower(), tower()])
    loader = torch.utils.data.DataLoader(
        range(60_000), 1000, True, collate_fn=lambda rows: {"views": [x[rows] for x in training]}
    )
    quiet: Any = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    _, seconds = worker.once(lambda: pl.Trainer(max_epochs=17, **quiet).fit(model, loader))
    with torch.no_grad():
        found = [[z.double().numpy() for z in model(each)] for each in (training, test)]
    return {"seconds": seconds, "value": worker.correlation_sum(*found)}


def _shipped_network() -> tuple[Any, int]:
    recipe = worker.recipe("best")
    side = recipe.preprocessing.size
    return encoder(recipe.architecture, side, True), side


@torch.no_grad()
def embed(count: int) -> dict[str, Any]:
    network, side = _shipped_network()
    images = torch.tensor(worker.pixels(count, side))
    return worker.timed(
        lambda: torch.cat([F.normalize(network(as_input(x))) for x in images.split(128)]).cpu()
    )


@torch.no_grad()
def episodes() -> dict[str, Any]:
    """As the replication does: both images of each of a trial's 20 pairs are embedded."""
    network, side = _shipped_network()
    images, sample = torch.tensor(worker.pixels(worker.TRIAL_IMAGES, side)), 50

    def work() -> None:
        for rows in torch.randint(len(images), (sample, 21)):
            query, support = (network(as_input(images[r])) for r in (rows[:1].repeat(20), rows[1:]))
            F.cosine_similarity(query, support).argmax().item()

    return worker.timed(work, sample / 10_000)


def loss(name: str, rows: int, width: int) -> dict[str, Any]:
    from pytorch_metric_learning import losses, miners, reducers

    f, g, y = (torch.tensor(x, device=DEVICE) for x in worker.loss_inputs(rows, width))
    triplet = losses.TripletMarginLoss(0.2, reducer=reducers.MeanReducer())
    cosface = losses.CosFaceLoss(rows // 4, width, margin=0.1, scale=30)
    arcface = losses.ArcFaceLoss(rows // 4, width, margin=0.5)
    proxy_anchor, multi = losses.ProxyAnchorLoss(rows // 4, width), losses.MultiSimilarityLoss()
    tables = [each.weight for each in (cosface, arcface, proxy_anchor)]
    for table in tables:
        table.data = g[: rows // 4].clone()
    supcon, contrastive = losses.SupConLoss(0.1), losses.ContrastiveLoss()
    hard, semihard = miners.BatchHardMiner(), miners.TripletMarginMiner(0.2, "semihard")
    compute = {
        "H-score": lambda: hscore(f, g),
        "supervised contrastive": lambda: supcon(f, y),
        "contrastive": lambda: contrastive(f, y),
        "triplet, hard": lambda: triplet(f, y, hard(f, y)),
        "triplet, semi-hard": lambda: triplet(f, y, semihard(f, y)),
        "cosine softmax": lambda: cosface(f, y),
        "ArcFace": lambda: arcface(f, y),
        "Proxy-Anchor": lambda: proxy_anchor(f, y),
        "Multi-Similarity": lambda: multi(f, y),
    }[name]
    learned = [f.requires_grad_(), g.requires_grad_(), *tables]

    def work() -> float:
        torch.autograd.grad(value := compute(), learned, allow_unused=True)
        _wait()
        return value.item()

    return worker.timed(work)


def predict(folder: str) -> dict[str, Any]:
    """Name a folder's images, with our preprocessing behind a `DataLoader`. Timed from outside."""
    from pathlib import Path

    from fewshot_jax.data.images import prepare
    from fewshot_jax.data.images.folders import image_files

    recipe, files = worker.recipe("best"), list(image_files(Path(folder)))
    network = _shipped_network()[0]
    enrolled = torch.randn(1000, 8 * recipe.architecture.features, device=DEVICE)
    loader = torch.utils.data.DataLoader(
        files,
        16,
        num_workers=1,
        collate_fn=lambda paths: torch.tensor(prepare(paths, recipe.preprocessing)),
        multiprocessing_context="fork",  # A new interpreter would import PyTorch again.
    )
    with torch.no_grad():
        for batch in loader:
            x = as_input(batch)
            views = torch.cat(
                [y.rot90(turns, (2, 3)) for y in (x, x.flip(3)) for turns in range(4)]
            )
            f = F.normalize(network(views.contiguous(memory_format=torch.channels_last)))
            print((torch.cat(f.chunk(8), 1) @ enrolled.T).softmax(1).topk(3).indices.tolist())
    return {}


if __name__ == "__main__":
    works = step, own, halves, embed, episodes, loss, predict
    worker.serve({work.__name__: work for work in works})
