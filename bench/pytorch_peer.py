"""PyTorch with its tensors in memory: on one device, or as DDP on gloo under torchrun.

Takes ddp_mnist's flags and writes the same metrics.jsonl, so that one harness times both.
"""

import argparse
import gzip
import json
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


def read_idx(folder: Path, pattern: str, header_bytes: int) -> Tensor:
    data = next(folder.glob(pattern)).read_bytes()
    if data.startswith(b"\x1f\x8b"):
        data = gzip.decompress(data)
    return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=header_bytes)


def load(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    labels = read_idx(folder, f"{split}-labels?idx1-ubyte*", 8).long()
    pixels = read_idx(folder, f"{split}-images?idx3-ubyte*", 16).view(len(labels), -1)
    return (pixels / 255 - 0.5) / 0.5, labels


def twin(widths: list[int]) -> nn.Module:
    """The `net` of ddp_mnist's model with these widths, from pixels to classes."""
    layers: list[nn.Module] = []
    for fan_in, fan_out in zip(widths, widths[1:], strict=False):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU()]
    return layers[0] if len(widths) == 2 else nn.Sequential(*layers[:-1])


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, required=True)
    parser.add_argument("--output-dir", type=Path, required=True)
    parser.add_argument("--model", choices=["linear", "mlp"], default="linear")
    parser.add_argument("--batch_size", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--graph", action="store_true")
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    images, labels = (t.to(args.device) for t in load(args.data_dir, "train"))
    test_images, test_labels = (t.to(args.device) for t in load(args.data_dir, "t10k"))
    hidden = [256, 128] if args.model == "mlp" else []
    model = net = twin([images.shape[1], *hidden, 10]).to(args.device)
    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    if ranks > 1:
        dist.init_process_group("gloo")
        model = DistributedDataParallel(net, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, fused=True)

    def eager_step(batch: Tensor) -> None:
        optimizer.zero_grad()
        logits = model(images.index_select(0, batch))
        nn.functional.cross_entropy(logits, labels.index_select(0, batch)).backward()
        optimizer.step()

    step = as_graph(eager_step, args.batch_size) if args.graph else eager_step
    lines = []
    for _ in range(args.epochs):
        start = time.perf_counter()
        order = torch.randperm(len(labels), device=args.device)
        for batch in order[rank::ranks].split(args.batch_size):
            step(batch)
        if args.device == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        with torch.no_grad():
            accuracy = (net(test_images).argmax(1) == test_labels).float().mean().item()
        lines.append(json.dumps({"train_seconds": seconds, "test_accuracy": accuracy}) + "\n")

    if rank == 0:
        (args.output_dir / "metrics.jsonl").write_text("".join(lines))
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
