"""Loads a default mlp strictly from the given file, and saves it again as PyTorch's users do.

Prints each new file's score on ./data as JSON. ./predicted gets that data with PyTorch's
predictions for test labels.
"""

import json
import struct
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

sys.path.insert(0, str(Path(__file__).parents[2] / "bench"))
from peer import load
from torch_models import dense, normalise

model = torch.nn.ModuleDict({"net": dense([784, 256, 128, 10])})
model.load_state_dict(load_file(sys.argv[1]), strict=True)
pixels, labels = map(torch.from_numpy, load(Path("data"), "mnist", train=False))
images = normalise(pixels).flatten(1)

predicted = Path("predicted")
predicted.mkdir()
for file in Path("data").iterdir():
    if not file.name.startswith("t10k-labels"):
        (predicted / file.name).symlink_to(file.absolute())
answers = bytes(model["net"](images).argmax(1).tolist())
(predicted / "t10k-labels-idx1-ubyte").write_bytes(struct.pack(">II", 0x801, 10000) + answers)


def score():
    logits = model.float()["net"](images)
    loss = torch.nn.functional.cross_entropy(logits, labels)
    return {"loss": loss.item(), "correct": (logits.argmax(1) == labels).sum().item()}


torch.save({"model": model.state_dict(), "epoch": 1}, "saved.pt")
scores = {"saved.pt": score()}
for name, dtype, prefix in [
    ("fp32.safetensors", torch.float32, "module."),
    ("fp16.safetensors", torch.float16, "my.own.wrapper."),
    ("bf16.safetensors", torch.bfloat16, ""),
]:
    save_file(model.to(dtype).state_dict(prefix=prefix), name)
    scores[name] = score()
print(json.dumps(scores))
