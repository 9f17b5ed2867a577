"""PyTorch at its best: the data in memory, and a fused optimizer."""

import torch
import torch_vit
from peer import flags, load, record_epoch, widths
from torch import Tensor, nn
from torch_models import convolutional, dense, normalise
from torch_speed import RANK, compiled, distributed, make_step, set_up, timed_epoch, with_autocast

parser = flags(__doc__, ("cnn", "resnet18", "resnet50", *torch_vit.MODELS), ("adam", "adamw"))
for flag, default in {
    "--num-layers": 12,
    "--hidden-size": 768,
    "--num-attention-heads": 12,
}.items():
    parser.add_argument(flag, type=int, default=default, help="for vit")
parser.add_argument("--channels-first", action="store_true", help="for colour images")
parser.add_argument("--compile", action="store_true")
parser.add_argument("--autotune", action="store_true", help="let --compile time many kernels")
parser.add_argument("--graph", action="store_true", help="replay the step as a CUDA graph")
args = parser.parse_args()
on_gpu, is_dense = args.device == "cuda", args.model in ("linear", "mlp")
is_vit = args.model in torch_vit.MODELS
layout = torch.contiguous_format if args.channels_first else torch.channels_last
set_up(args)


def on_device(train: bool) -> tuple[Tensor, Tensor]:
    arrays = load(args.data_dir, args.dataset, train)
    pixels, labels = (torch.from_numpy(array).to(args.device) for array in arrays)
    # Beside a convolution, normalising each batch costs nothing and saves memory.
    return normalise(pixels).flatten(1) if is_dense else pixels, labels


images, labels = on_device(train=True)
test_images, test_labels = on_device(train=False)
if is_dense:
    net = dense(widths(args, images.shape[1]))
else:
    shape = images.shape[1:3]
    net = torch_vit.transformer(args, *shape) if is_vit else convolutional(args.model, *shape)
    net.to(memory_format=layout)  # type: ignore[call-overload, unused-ignore]
model = distributed(args, net.to(args.device))
kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
options = {"capturable": True} if on_gpu and args.graph and args.optimizer != "sgd" else {}
parameters = torch_vit.decay_groups(net) if is_vit else [{"params": net.parameters()}]
optimizer = kind[args.optimizer](
    parameters, lr=args.lr, weight_decay=args.weight_decay, fused=True, **options
)


def loss_of(batch: Tensor) -> Tensor:
    x = images.index_select(0, batch)
    logits = model(x if is_dense else normalise(x, layout))
    return nn.functional.cross_entropy(logits, labels.index_select(0, batch))


step = make_step(args, compiled(args, with_autocast(args, loss_of), images, labels), optimizer)
for _ in range(args.epochs):
    net.train()
    seconds = timed_epoch(args, step, len(labels))

    net.eval()
    with torch.no_grad():
        parts = test_images.split(args.batch_size)
        answers = torch.cat([net(x if is_dense else normalise(x, layout)) for x in parts]).argmax(1)
    if RANK == 0:
        record_epoch(args, seconds, (answers == test_labels).float().mean().item())
