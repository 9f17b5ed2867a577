"""Trains the convolutional twins for three steps on ./data, alone or as DDP under torchrun.

For each case it saves <case>.safetensors before, and <case>-end.safetensors after. It computes in
fp64, so that only one side of the comparison rounds.
"""

import json
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[2] / "bench"))
from peer import load
from torch_models import convolutional, normalise

BATCH = 16  # a rank's


def make(case):
    torch.manual_seed(0)
    net = convolutional("resnet18" if case == "small-stem" else case, 3, 32)
    if case == "small-stem":
        net.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        net.maxpool = nn.Identity()
    # From its usual start, rounding switches some ReLU, and within three steps PyTorch's own fp32
    # is far from its fp64. These weights keep every ReLU of a ResNet well on or well off.
    for layer in net.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.uniform_(layer.weight, 0.04, 0.06)
            layer.bias.data[0::2], layer.bias.data[1::2] = 0.4, -0.4
    return net


def batch_of(split, rows):
    pixels, labels = map(torch.from_numpy, load(Path("data/cifar10"), "cifar10", split == "train"))
    return normalise(pixels[rows]).double(), labels[rows]


def train(case):
    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    model = net = make(case)
    if rank == 0:
        save_file(net.state_dict(prefix="module."), f"{case}.safetensors")
    net.double()
    if ranks > 1:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01 if case == "cnn" else 0.001)
    for step in range(3):
        images, labels = batch_of("train", slice(step * BATCH * ranks + rank, None, ranks))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[:BATCH]), labels[:BATCH]).backward()
        optimizer.step()
    if rank == 0:
        save_file(net.float().state_dict(), f"{case}-end.safetensors")
    if ranks > 1:
        dist.destroy_process_group()


def score(case, file):
    """Loads one of ddp_mnist's files strictly."""
    net = make(case)
    weights = load_file(file)
    assert all(weights[name].dtype == own.dtype for name, own in net.state_dict().items())
    net.load_state_dict(weights, strict=True)
    images, labels = batch_of("test", slice(None))
    return nn.functional.cross_entropy(net.double().eval()(images), labels).item()


def write_pickles():
    """The data again as Python 3 pickles it, with each protocol and both orders of an array."""
    Path("pickles").mkdir()
    for i, file in enumerate(sorted(Path("data/cifar10").iterdir())):
        records = np.fromfile(file, np.uint8).reshape(-1, 3073)
        data = records[:, 1:].copy(order="CF"[i // 3])
        batch = {b"labels": records[:, 0].tolist(), b"data": data, b"filenames": [b"a.png"]}
        Path("pickles", file.stem).write_bytes(pickle.dumps(batch, [2, 3, 5, 4, 5, 2][i]))


if __name__ == "__main__":
    command, *cases = sys.argv[1:]
    if command == "train":
        for case in cases:
            train(case)
    else:
        write_pickles()
        print(json.dumps({case: score(case, f"{case}/model.safetensors") for case in cases}))
