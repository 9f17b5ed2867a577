"""minimal.py GLOBAL_BATCH: prints how far ./model.safetensors is from two epochs of PyTorch."""

import gzip
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file


def values(name, header):
    data = bytearray(gzip.decompress(Path("data", name + ".gz").read_bytes())[header:])
    return torch.frombuffer(data, dtype=torch.uint8)


labels = values("train-labels-idx1-ubyte", 8).long()
images = (values("train-images-idx3-ubyte", 16).view(len(labels), -1) / 255 - 0.5) / 0.5
model = torch.nn.ModuleDict({"net": torch.nn.Linear(images.shape[1], int(labels.max()) + 1)})
for parameter in model.parameters():
    torch.nn.init.zeros_(parameter)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
batch = int(sys.argv[1])
for _ in range(2):
    for x, y in zip(images.split(batch), labels.split(batch), strict=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model.net(x), y).backward()
        optimizer.step()

expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
assert all(tensor.abs().max() > 1e-4 for tensor in expected.values())
model.load_state_dict(load_file("model.safetensors"))
print(max(float((model.state_dict()[name] - expected[name]).abs().max()) for name in expected))
