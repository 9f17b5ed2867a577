"""PyTorch at its best on cnn and resnet18: images in memory, channels last, a fused optimizer.

Takes ddp_mnist's flags and writes the same metrics.jsonl, so that one harness times both.
"""

import argparse
import json
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch
from pytorch_peer import read_idx
from torch import Tensor, nn


class Cnn(nn.Module):
    def __init__(self, channels: int, side: int) -> None:
        super().__init__()
        self.net = nn.Sequential(
            *(nn.Conv2d(channels, 16, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
            nn.Flatten(),
            *(nn.Linear(32 * (side // 4) ** 2, 128), nn.ReLU(inplace=True), nn.Linear(128, 10)),
        )

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.net(images)
        return logits


def twin(model: str, channels: int, side: int) -> nn.Module:
    if model == "cnn":
        return Cnn(channels, side)
    from torchvision.models import resnet18

    net: nn.Module = resnet18(num_classes=10)
    return net


def load_mnist(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    split = split.replace("test", "t10k")
    pixels = read_idx(folder, f"{split}-images?idx3-ubyte*", 16).view(-1, 1, 28, 28)
    return pixels, read_idx(folder, f"{split}-labels?idx1-ubyte*", 8).long()


def load_cifar(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    files = sorted(folder.glob("test_batch.bin" if split == "test" else "data_batch_?.bin"))
    records = torch.cat([read_idx(folder, file.name, 0) for file in files]).view(-1, 3073)
    return records[:, 1:].view(-1, 3, 32, 32), records[:, 0].long()


def normalise(pixels: Tensor) -> Tensor:
    if pixels.shape[1] == 1:
        return (pixels / 255 - 0.5) / 0.5
    mean = torch.tensor([0.4914, 0.4822, 0.4465], device=pixels.device).view(3, 1, 1)
    deviation = torch.tensor([0.2023, 0.1994, 0.2010], device=pixels.device).view(3, 1, 1)
    return ((pixels / 255 - mean) / deviation).contiguous(memory_format=torch.channels_last)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, required=True)
    parser.add_argument("--dataset", choices=["mnist", "cifar10"], default="mnist")
    parser.add_argument("--output-dir", type=Path, required=True)
    parser.add_argument("--model", choices=["cnn", "resnet18"], default="cnn")
    parser.add_argument("--optimizer", choices=["adam", "adamw"], default="adamw")
    parser.add_argument("--lr", type=float, default=0.001)
    parser.add_argument("--batch_size", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # fp32, as on the other side
    load = load_cifar if args.dataset == "cifar10" else load_mnist
    pixels, labels = (t.to(args.device) for t in load(args.data_dir, "train"))
    test_pixels, test_labels = (t.to(args.device) for t in load(args.data_dir, "test"))
    net = twin(args.model, pixels.shape[1], pixels.shape[2]).to(args.device)
    net.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    kind = torch.optim.Adam if args.optimizer == "adam" else torch.optim.AdamW
    optimizer = kind(net.parameters(), lr=args.lr, weight_decay=0, fused=True)

    def eager_loss(batch: Tensor) -> Tensor:
        return nn.functional.cross_entropy(net(normalise(pixels[batch])), labels[batch])

    loss: Callable[[Tensor], Tensor] = eager_loss
    if args.compile:
        loss = torch.compile(eager_loss, mode="reduce-overhead", dynamic=False)

    lines = []
    for _ in range(args.epochs):
        start = time.perf_counter()
        net.train()
        for batch in torch.randperm(len(labels), device=args.device).split(args.batch_size):
            optimizer.zero_grad()
            loss(batch).backward()
            optimizer.step()
        if args.device == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        net.eval()
        with torch.no_grad():
            answers = [
                net(normalise(part)).argmax(1) for part in test_pixels.split(args.batch_size)
            ]
        accuracy = (torch.cat(answers) == test_labels).float().mean().item()
        lines.append(json.dumps({"train_seconds": seconds, "test_accuracy": accuracy}) + "\n")
    (args.output_dir / "metrics.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
