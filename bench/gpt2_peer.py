"""GPT-2 in PyTorch at its best, with fused attention and a fused optimizer, from random weights."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peer import flags, record_epoch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, gelu, linear, scaled_dot_product_attention
from torch_speed import add_speed_flags, compiled, make_step, set_up, timed_epochs, with_autocast

parser = flags(__doc__, ("gpt2",))
add_speed_flags(parser)
parser.add_argument("--seq-length", type=int, required=True)
args = parser.parse_args()
set_up(args)
CONFIG = json.loads(Path(args.data_dir, "config.json").read_text())
WIDTH = CONFIG["n_embd"]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.fc1, self.fc2 = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x: Tensor) -> Any:
        heads = self.qkv(self.norm1(x)).unflatten(2, (3, CONFIG["n_head"], -1))
        q, k, v = heads.permute(2, 0, 3, 1, 4).unbind()
        y = scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.proj(y.transpose(1, 2).flatten(2))
        return x + self.fc2(gelu(self.fc1(self.norm2(x)), approximate="tanh"))


class Gpt2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # As in nanoGPT, the vocabulary is padded to a width that suits tensor cores.
        self.words = nn.Embedding(64 * math.ceil(CONFIG["vocab_size"] / 64), WIDTH)
        self.positions, self.norm = nn.Embedding(CONFIG["n_positions"], WIDTH), nn.LayerNorm(WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(CONFIG["n_layer"])))
        for weight in self.parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=0.02)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.blocks(self.words(ids) + self.positions.weight[: ids.shape[1]])
        return linear(self.norm(x), self.words.weight)


text = torch.from_numpy(np.fromfile(args.data_dir / "tokens.bin", "<u2").astype(np.int64))
samples = text.unfold(0, args.seq_length + 1, args.seq_length).contiguous().to(args.device)
with torch.device(args.device):
    net = Gpt2()
is_captured = args.graph and args.device == "cuda"
optimizer = torch.optim.AdamW(
    net.parameters(), 1e-4, weight_decay=0, fused=True, capturable=is_captured
)


def loss_of(batch: Tensor) -> Tensor:
    ids = samples[batch]
    return cross_entropy(net(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


step = make_step(compiled(args, with_autocast(args, loss_of), samples), optimizer)
for seconds in timed_epochs(args, step, len(samples)):
    record_epoch(args, seconds, accuracy=0)
