"""Prints the test loss, on ./data, of a default mlp that PyTorch loads from the given file."""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

sys.path.insert(0, str(Path(__file__).parents[2] / "bench"))
from pytorch_peer import load, twin

model = torch.nn.ModuleDict({"net": twin([784, 256, 128, 10])})
model.load_state_dict(load_file(sys.argv[1]), strict=True)
images, labels = load(Path("data"), "t10k")
print(torch.nn.functional.cross_entropy(model["net"](images), labels).item())
