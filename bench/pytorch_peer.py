"""PyTorch at its best: the data in memory, and a fused optimizer.

With RANK and WORLD_SIZE, as from torchrun, it is DDP: on gloo, or on GPUs NCCL.
"""

import os
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from peer import flags, load, record_epoch, widths
from torch import Tensor, nn
from torch_models import convolutional, dense, normalise

parser = flags(__doc__, more_models=("cnn", "resnet18"), more_optimizers=("adam", "adamw"))
parser.add_argument("--compile", action="store_true")
parser.add_argument("--graph", action="store_true", help="replay the step as a CUDA graph")
args = parser.parse_args()
on_gpu, is_dense = args.device == "cuda", args.model in ("linear", "mlp")
rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
if on_gpu:
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
torch.backends.cudnn.benchmark = True
torch.backends.cudnn.allow_tf32 = False  # fp32, as on the other side
torch.set_flush_denormal(True)  # Adam's moments reach them, and they are slow
torch.manual_seed(0)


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
    net = convolutional(args.model, *images.shape[1:3])
    net.to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]
model = net.to(args.device)
if ranks > 1:
    dist.init_process_group("nccl" if on_gpu else "gloo")
    model = nn.parallel.DistributedDataParallel(
        net, gradient_as_bucket_view=True, broadcast_buffers=False, static_graph=True
    )
kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
options = {"capturable": True} if args.graph and args.optimizer != "sgd" else {}
optimizer = kind[args.optimizer](
    net.parameters(), lr=args.lr, weight_decay=args.weight_decay, fused=True, **options
)


def loss_of(batch: Tensor) -> Tensor:
    x = images.index_select(0, batch)
    logits = model(x if is_dense else normalise(x))
    return nn.functional.cross_entropy(logits, labels.index_select(0, batch))


mode = "reduce-overhead" if on_gpu else None
loss = torch.compile(loss_of, mode=mode, dynamic=False) if args.compile else loss_of


def eager_step(batch: Tensor) -> None:
    optimizer.zero_grad()
    loss(batch).backward()
    optimizer.step()


def as_graph(step: Callable[[Tensor], None], batch_size: int) -> Callable[[Tensor], None]:
    """The whole step as one CUDA graph. A short batch still runs eagerly."""
    indices = torch.arange(batch_size, device="cuda")
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step(indices)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(indices)

    def replay(batch: Tensor) -> None:
        if len(batch) < batch_size:
            step(batch)
        else:
            indices.copy_(batch)
            graph.replay()

    return replay


step = as_graph(eager_step, args.batch_size) if args.graph else eager_step
for _ in range(args.epochs):
    start = time.perf_counter()
    net.train()
    for batch in torch.randperm(len(labels))[rank::ranks].to(args.device).split(args.batch_size):
        step(batch)
    if on_gpu:
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start

    net.eval()
    with torch.no_grad():
        parts = test_images.split(args.batch_size)
        answers = torch.cat([net(x if is_dense else normalise(x)).argmax(1) for x in parts])
    if rank == 0:
        record_epoch(args, seconds, (answers == test_labels).float().mean().item())
    if ranks > 1:
        dist.barrier()  # so that no rank's clock runs while another tests
if ranks > 1:
    dist.destroy_process_group()
