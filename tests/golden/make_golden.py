"""Trains the PyTorch twins for 20 steps, and saves what ddp_mnist must arrive at.

Without arguments it rewrites the files beside it, from a small random data set. Given a folder of
IDX files and an output folder, it makes the same files for that data and the default widths.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

sys.path.insert(0, str(Path(__file__).parents[2] / "bench"))
from pytorch_peer import load, twin

STEPS = 20

# ddp_mnist's flags, and the same in PyTorch.
RECIPES = {
    "sgd": ("--lr 0.05", torch.optim.SGD, {"lr": 0.05}),
    "momentum": (
        "--lr 0.01 --momentum 0.9 --weight-decay 0.1",
        torch.optim.SGD,
        {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.1},
    ),
    "adam": ("--optimizer adam --weight-decay 0.1", torch.optim.Adam, {"weight_decay": 0.1}),
    "adamw": ("--optimizer adamw --weight-decay 0.1", torch.optim.AdamW, {"weight_decay": 0.1}),
}


def save_runs(folder, images, labels, batch_size, hidden):
    batches = list(zip(images.split(batch_size), labels.split(batch_size), strict=True))
    for name, widths in {"linear": [], "mlp": hidden}.items():
        for recipe, (flags, optimizer_class, settings) in RECIPES.items():
            torch.manual_seed(0)
            net = twin([images.shape[1], *widths, int(labels.max()) + 1])
            model = torch.nn.ModuleDict({"net": net})
            save_file(model.state_dict(), folder / f"{name}.safetensors")
            optimizer = optimizer_class(net.parameters(), **settings)
            for step in range(STEPS):
                x, y = batches[step % len(batches)]
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(net(x), y).backward()
                optimizer.step()
            words = f"--model {name} --hidden {','.join(map(str, hidden))} {flags} "
            words += f"--global-batch-size {batch_size} --no-shuffle --max-steps {STEPS}"
            metadata = {"flags": json.dumps(words.split())}
            save_file(model.state_dict(), folder / f"{name}-{recipe}.safetensors", metadata)


def toy_data():
    """Follows a formula, so that program/golden_test.cpp can make the same."""
    index = torch.arange(50 * 32).view(50, 32)
    pixels = (index * index * 7 + index * 13) % 251
    return (pixels / 255 - 0.5) / 0.5, pixels[:, 0] % 5


if __name__ == "__main__":
    if len(sys.argv) == 3:
        save_runs(Path(sys.argv[2]), *load(Path(sys.argv[1]), "train"), 64, [256, 128])
    else:
        save_runs(Path(__file__).parent, *toy_data(), 8, [19, 12])
