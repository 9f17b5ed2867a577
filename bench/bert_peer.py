"""BERT's pre-training in PyTorch at its best.

It has fused attention and a fused optimizer, and decodes only the masked positions. Its samples
are masked beforehand, so it needs no loader. Short ones are padded, as in Megatron, and only then
does it take an attention mask.
"""

import math
from typing import Any

import numpy as np
import torch
from peer import add_transformer_flags, flags, record_epoch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, dropout, gelu, linear, scaled_dot_product_attention
from torch_speed import (
    RANK,
    add_speed_flags,
    compiled,
    distributed,
    make_step,
    set_up,
    timed_epochs,
    with_autocast,
)

DROPOUT, MASK, MASK_PROB = 0.1, 4, 0.15

parser = flags(__doc__, ("bert", "megatron-bert"))
add_transformer_flags(parser)
add_speed_flags(parser)
parser.add_argument("--seq-length", type=int, required=True)
parser.add_argument("--vocab-file", type=open, required=True)
for flag in ("--split", "--short-seq-prob", "--eval-interval"):
    parser.add_argument(flag, help="for ddp_mnist alone")
args = parser.parse_args()
set_up(args)
NORM_FIRST = args.model == "megatron-bert"


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def attend(self, x: Tensor, seen: Tensor | None) -> Tensor:
        heads = self.qkv(x).unflatten(2, (3, args.num_attention_heads, -1))
        q, k, v = heads.permute(2, 0, 3, 1, 4).unbind()
        y = (
            scaled_dot_product_attention(q, k, v, seen, dropout_p=DROPOUT)
            .transpose(1, 2)
            .flatten(2)
        )
        return dropout(self.proj(y), DROPOUT)

    def mlp(self, x: Tensor) -> Tensor:
        return dropout(self.fc2(gelu(self.fc1(x))), DROPOUT)

    def forward(self, x: Tensor, seen: Tensor | None) -> Any:
        if NORM_FIRST:
            x = x + self.attend(self.norm1(x), seen)
            return x + self.mlp(self.norm2(x))
        x = self.norm1(x + self.attend(x, seen))
        return self.norm2(x + self.mlp(x))


class Bert(nn.Module):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.words, self.segments = nn.Embedding(vocabulary, width), nn.Embedding(2, width)
        self.positions, self.norm = nn.Embedding(512, width), nn.LayerNorm(width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(args.num_layers))
        self.transform = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width))
        self.bias = nn.Parameter(torch.zeros(vocabulary))
        self.order = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2))
        for weight in self.parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=0.02)

    def forward(self, ids: Tensor, segments: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        x = self.words(ids) + self.segments(segments) + self.positions.weight[: ids.shape[1]]
        x = dropout(x if NORM_FIRST else self.norm(x), DROPOUT)
        seen = (ids != 0)[:, None, None] if HAS_PADDING else None
        for block in self.blocks:
            x = block(x, seen)
        x = self.norm(x) if NORM_FIRST else x
        masked = x.gather(1, places[..., None].expand(-1, -1, x.shape[2])).flatten(0, 1)
        return linear(self.transform(masked), self.words.weight, self.bias), self.order(x[:, 0])


corpus = np.fromfile(args.data_dir / "corpus.bin", "<u2").astype(np.int64)
index = (args.data_dir / "corpus.idx").read_bytes()
halves = np.frombuffer(index, "<i4", count=int.from_bytes(index[18:26], "little"), offset=34)
lengths = torch.from_numpy(2 * halves[::2]).to(args.device)
is_real = torch.arange(args.seq_length, device=args.device) < lengths[:, None]
HAS_PADDING = not is_real.all()
ids = torch.zeros_like(is_real, dtype=torch.long)
ids[is_real] = torch.from_numpy(corpus).to(args.device)
# Each sample has as many masked tokens as ours have on average.
MASKED = max(int(MASK_PROB * (lengths.float().mean() - 3)), 1)
places = (torch.rand_like(ids, dtype=torch.float) - is_real.float()).argsort()[:, :MASKED]
labels, swapped = ids.gather(1, places), ids[:, 0] % 2
ids.scatter_(1, places, MASK)
segments = (torch.arange(args.seq_length, device=args.device) >= args.seq_length // 2).long()

with torch.device(args.device):
    # As in Megatron, the vocabulary is padded to a width that suits tensor cores.
    net = Bert(128 * math.ceil(len(args.vocab_file.readlines()) / 128), args.hidden_size)
model = distributed(args, net)
groups: list[dict[str, Any]] = [
    {"params": [each for each in net.parameters() if each.ndim > 1]},
    {"params": [each for each in net.parameters() if each.ndim == 1], "weight_decay": 0},
]
is_captured = args.graph and args.device == "cuda"
optimizer = torch.optim.AdamW(groups, lr=1e-4, fused=True, capturable=is_captured)


def loss_of(batch: Tensor) -> Tensor:
    tokens, order = model(ids[batch], segments, places[batch])
    return cross_entropy(tokens, labels[batch].flatten()) + cross_entropy(order, swapped[batch])


loss = compiled(args, with_autocast(args, loss_of), ids, places, labels, swapped)
step = make_step(loss, optimizer, clipped=list(net.parameters()))
for seconds in timed_epochs(args, step, len(ids)):
    if RANK == 0:
        record_epoch(args, seconds, accuracy=0)
