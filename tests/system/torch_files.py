"""Saves the weights of run/model.safetensors in the ways in which people do.

Prints which files hold those very weights, and a part of the refusal of each other one.
"""

import argparse
import json
import os
import pickle
import zipfile
from collections import OrderedDict, defaultdict
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn

state = OrderedDict(load_file("run/model.safetensors"))
first, second, head = (state[f"net.{i}.weight"].shape for i in (0, 7, 9))
layers = [nn.Conv2d(first[1], 16, 3), nn.ReLU(), nn.MaxPool2d(2)]
layers += [nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
layers += [nn.Linear(second[1], 128), nn.ReLU(), nn.Linear(128, head[0])]
model = nn.ModuleDict({"net": nn.Sequential(*layers)})
model.load_state_dict(state)
optimizer = torch.optim.Adam(model.parameters())
sum(p.sum() for p in model.parameters()).backward()
optimizer.step()
model.load_state_dict(state)
zeros = {name: 0 * tensor for name, tensor in state.items()}
flat = torch.cat([tensor.flatten() for tensor in state.values()])
parts = flat.split([tensor.numel() for tensor in state.values()])


class Trap:
    def __reduce__(self):
        return os.mkdir, ("was-run",)


def with_attribute(tensor):
    tensor = tensor.clone()
    tensor.note = "mine"
    return tensor


def each(change, prefix=""):
    return {prefix + name: change(tensor) for name, tensor in state.items()}


lightning = each(lambda t: t, "model.") | {"criterion.weight": torch.ones(5, dtype=torch.int32)}
extras = {"acc": 91.0, "loss": torch.tensor(0.5), "seed": 2**70, "seen": {1, 2}, "trap": Trap()}
extras |= {"args": argparse.Namespace(lr=0.1), "np": np.float64(1), "rng": torch.get_rng_state()}
extras |= {"optimizer": optimizer.state_dict(), "losses": [0.5] * 100_000, "path": Path("x")}
same = {
    "bare.pt": model.state_dict(),
    "nested.pth": {"net": model.state_dict(prefix="module.")} | extras,
    "tuple.pt": (3, {"deep": {"er": state}}),
    "ema.pt": {"model": state, "ema": zeros},
    "lightning.ckpt": {"state_dict": lightning},
    "parameters.pt": dict(model.named_parameters()),
    "module.pt": nn.DataParallel(model),
    "double.pt": each(torch.Tensor.double),
    "transposed.pt": each(lambda t: t.transpose(0, -1).contiguous().transpose(0, -1)),
    "views.pt": {n: part.view(t.shape) for (n, t), part in zip(state.items(), parts, strict=True)},
    "attributes.pt": each(with_attribute),
    "subclass.pt": defaultdict(list, model=state),
    "caf\u00e9 1.bin": state,
}
for name, value in same.items():
    torch.save(value, name)
torch.save(same["nested.pth"], "protocol-5.pt", pickle_protocol=5)
for name in ["nested.pth", "module.pt", "views.pt"]:
    torch.save(same[name], "old-" + name, _use_new_zipfile_serialization=False)
save_file(lightning, "lightning.safetensors")
others = ["protocol-5.pt", "old-nested.pth", "old-module.pt", "old-views.pt"]
for name, is_zip in {"protocol-1.pt": True, "old-protocol-1.pt": False}.items():
    torch.save(same["nested.pth"], name, pickle_protocol=1, _use_new_zipfile_serialization=is_zip)
    others.append(name)
shards = {name: f"{name.split('.')[-1]}.bin" for name in state}
for shard in set(shards.values()):
    torch.save({name: state[name] for name in state if shards[name] == shard}, shard)
Path("pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
others.append("pytorch_model.bin.index.json")

loop = {"a": []}
loop["a"].append(loop)
refused = {
    "two.pt": ({"teacher": zeros, "student": state}, "several sets of weights"),
    "none.pt": ({"epoch": 1}, "has no weights"),
    "loop.pt": (loop, "deep"),
    "integers.pt": (each(torch.Tensor.int), "is I32"),
    "sparse.pt": (each(torch.Tensor.to_sparse), "sparse"),
    "twice.pt": (each(lambda t: t, "q.") | each(lambda t: t, "k."), '"k.net.", "q.net."'),
    "nan.pt": (each(lambda t: t * torch.nan), "NaN"),
    "deeper.pt": (state | {"net.11.weight": torch.ones(2, 2)}, "net.11.weight has no place"),
}
for name, (value, _) in refused.items():
    torch.save(value, name)
causes = {name: cause for name, (_, cause) in refused.items()}
for name in ["bare.pt", "old-views.pt"]:
    Path("cut-" + name).write_bytes(Path(name).read_bytes()[:-200])
    causes["cut-" + name] = "cut short"
Path("plain.pkl").write_bytes(pickle.dumps(state))
with zipfile.ZipFile("packed.zip", "w", zipfile.ZIP_DEFLATED) as archive:
    archive.write("bare.pt")
np.savez_compressed("arrays.npz", **each(torch.Tensor.numpy))
torch.jit.script(nn.Linear(1, 1)).save("script.pt")
causes |= {"arrays.npz": "NumPy", "script.pt": "TorchScript"}
causes |= {"plain.pkl": "not from torch.save", "packed.zip": "Unpack it"}
print(json.dumps({"same": [*same, *others, "lightning.safetensors"], "refused": causes}))
