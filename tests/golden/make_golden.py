"""Trains the PyTorch twins for 20 steps, and saves what ddp_mnist must arrive at.

Without arguments it rewrites the files beside it, from a small random data set. Given a folder of
IDX files and an output folder, it makes the same files for that data and the default widths.
"""

import itertools
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR

sys.path.insert(0, str(Path(__file__).parents[2] / "bench"))
from peer import load
from torch_models import dense, normalise

STEPS = 20
MARGIN = 2e-6  # between zero and any ReLU's input
DROPOUT, VALIDATION = 3, 4  # purposes in src/engine/core/random.h


@dataclass
class Recipe:
    """ddp_mnist's flags, and the same in PyTorch."""

    flags: str
    optimizer: Callable
    criterion: Callable = field(default_factory=nn.CrossEntropyLoss)
    scheduler: Callable = partial(LinearLR, start_factor=1)
    max_norm: float = 0
    dropout: float = 0
    val_split: float = 0
    drop_last: bool = False


def mse(logits, labels):
    return nn.MSELoss()(logits, nn.functional.one_hot(labels, logits.shape[1]).to(logits))


def after_warmup(steps, decay):
    def scheduler(optimizer):
        warmup = LinearLR(optimizer, 1 / steps, total_iters=steps - 1)
        return SequentialLR(optimizer, [warmup, decay(optimizer)], [steps])

    return scheduler


RECIPES = {
    "sgd": Recipe("--lr 0.05", partial(SGD, lr=0.05)),
    "momentum": Recipe(
        "--lr 0.01 --momentum 0.9 --weight-decay 0.1",
        partial(SGD, lr=0.01, momentum=0.9, weight_decay=0.1),
    ),
    "adam": Recipe("--optimizer adam --weight-decay 0.1", partial(Adam, weight_decay=0.1)),
    "adamw": Recipe("--optimizer adamw --weight-decay 0.1", partial(AdamW, weight_decay=0.1)),
    # Plain SGD, so that backward does the update on one rank.
    "cosine": Recipe(
        "--lr 0.08 --sched cosine --warmup-steps 4 --min-lr 0.01 --label-smoothing 0.1 "
        "--dropout 0.25 --val-split 0.1",
        partial(SGD, lr=0.08),
        nn.CrossEntropyLoss(label_smoothing=0.1),
        after_warmup(4, partial(CosineAnnealingLR, T_max=STEPS - 4, eta_min=0.01)),
        dropout=0.25,
        val_split=0.1,
    ),
    "clipped": Recipe(
        "--lr 0.02 --momentum 0.9 --nesterov --clip-grad 0.6 --batch_size 3 --drop-last",
        partial(SGD, lr=0.02, momentum=0.9, nesterov=True),
        max_norm=0.6,
        drop_last=True,
    ),
    "mse": Recipe(
        "--loss mse --optimizer adamw --betas 0.8,0.95 --eps 1e-3 --schedule linear --min-lr 1e-4",
        partial(AdamW, betas=(0.8, 0.95), eps=1e-3, weight_decay=0),
        mse,
        partial(LinearLR, start_factor=1, end_factor=0.1, total_iters=STEPS),
    ),
}


def random_bits(purpose, index, counters):
    """ddp_mnist's random numbers at seed 0. PyTorch's own would drop and hold out other things."""

    def mix(x):
        x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
        x = (x ^ (x >> 27)) * 0x94D049BB133111EB
        return x ^ (x >> 31)

    key = mix(mix(mix(np.zeros(1, np.uint64)) + purpose) + index)
    return mix(key + (counters.numpy().astype(np.uint64) + 1) * 0x9E3779B97F4A7C15)


def training_samples(count, val_split):
    lots = list(range(count))
    bits = random_bits(VALIDATION, 0, torch.arange(count)).tolist()
    for i in range(count - 1, 0, -1):
        j = (bits[i] >> 1) % (i + 1)
        lots[i], lots[j] = lots[j], lots[i]
    return torch.arange(count)[torch.tensor(lots) >= round(val_split * count)]


def forward(net, x, samples, step, dropout):
    first_unit = 0
    for layer in net if isinstance(net, nn.Sequential) else [net]:
        x = layer(x)
        if isinstance(layer, nn.ReLU):
            counters = (samples[:, None] << 32) + first_unit + torch.arange(x.shape[1])
            kept = (random_bits(DROPOUT, step, counters) >> 40) / 2**24 >= dropout
            x = x * torch.from_numpy(kept) / (1 - dropout)
            first_unit += x.shape[1]
    return x


def train(net, recipe, images, labels, batch_size):
    batches = training_samples(len(labels), recipe.val_split).split(batch_size)
    if recipe.drop_last:
        batches = [batch for batch in batches if len(batch) == batch_size]
    optimizer = recipe.optimizer(net.parameters())
    scheduler = recipe.scheduler(optimizer)
    for step in range(STEPS):
        batch = batches[step % len(batches)]
        optimizer.zero_grad()
        logits = forward(net, images[batch], batch, step, recipe.dropout)
        loss = recipe.criterion(logits, labels[batch])
        loss.backward()
        if recipe.max_norm:
            nn.utils.clip_grad_norm_(net.parameters(), recipe.max_norm)
        optimizer.step()
        scheduler.step()
    return loss.item()


def run_clear_of_kinks(widths, recipe, images, labels, batch_size):
    """From the first seed at which rounding cannot decide whether a ReLU is on. One such ReLU in
    half a million moves weights by 1e-3, whoever computes them."""
    margins = []
    for seed in itertools.count():
        torch.manual_seed(seed)
        model = nn.ModuleDict({"net": dense(widths)})
        start = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        margins.clear()
        for layer in model.modules():
            if isinstance(layer, nn.ReLU):
                layer.register_forward_pre_hook(lambda _, x: margins.append(x[0].abs().min()))
        last_loss = train(model.net.to(images), recipe, images, labels, batch_size)
        if all(margin > MARGIN for margin in margins):
            return seed, start, model.float().state_dict(), last_loss


def save_runs(folder, images, labels, batch_size, hidden):
    for name, inner in {"linear": [], "mlp": hidden}.items():
        widths = [images.shape[1], *inner, int(labels.max()) + 1]
        for recipe_name, recipe in RECIPES.items():
            seed, start, end, loss = run_clear_of_kinks(widths, recipe, images, labels, batch_size)
            words = f"--model {name} --hidden {','.join(map(str, hidden))} {recipe.flags} "
            words += f"--global-batch-size {batch_size} --no-shuffle --max-steps {STEPS}"
            metadata = {"flags": json.dumps(words.split()), "last_loss": str(loss)}
            if seed != 0:
                metadata["start"] = f"{name}-seed-{seed}.safetensors"
            save_file(start, folder / metadata.get("start", f"{name}.safetensors"))
            save_file(end, folder / f"{name}-{recipe_name}.safetensors", metadata)


def toy_data():
    """Follows a formula, so that support/golden.h can make the same."""
    index = torch.arange(50 * 32).view(50, 32)
    pixels = (index * index * 7 + index * 13) % 251
    return (pixels / 255 - 0.5) / 0.5, pixels[:, 0] % 5


if __name__ == "__main__":
    if len(sys.argv) == 3:
        # Among so many weights, a few have gradients near Adam's eps, which magnifies rounding.
        # In fp32, PyTorch itself ends 1.3e-5 from the exact result.
        pixels, labels = map(torch.from_numpy, load(Path(sys.argv[1]), "mnist", train=True))
        images = normalise(pixels).flatten(1)
        save_runs(Path(sys.argv[2]), images.double(), labels, 64, [256, 128])
    else:
        save_runs(Path(__file__).parent, *toy_data(), 8, [19, 12])
