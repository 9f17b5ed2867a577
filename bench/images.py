"""Times cnn and resnet18 beside PyTorch on this machine, and prints a Markdown table.

cnn trains on MNIST. resnet18 trains on random images in CIFAR-10's layout, since their values do
not change the time. Flags that are not listed here go to `ddp_mnist download`.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from run import find_data, machine, row

FLAGS = {
    "cnn": "--optimizer adamw",
    "resnet18": "--dataset cifar10 --optimizer adam --lr 1e-4 --batch_size 1024",
}
TARGETS = {"cpu": {"cnn": 2.5, "resnet18": 1.5}, "cuda": {"cnn": 1.3, "resnet18": 1.3}}


def write_random_cifar(folder: Path, images_a_file: int) -> None:
    for name in [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]:
        records = (bytes([i % 10]) + random.randbytes(3072) for i in range(images_a_file))
        (folder / f"{name}.bin").write_bytes(b"".join(records))


def take_turn(command: list[str]) -> tuple[list[float], float]:
    """Returns the seconds of each epoch but the first, which warms up, and the peak megabytes."""
    with tempfile.TemporaryDirectory() as output, Path(output, "log").open("w+") as log:
        process = subprocess.Popen([*command, "--output-dir", output], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            sys.exit(f"{command[0]} failed:\n{Path(log.name).read_text()}")
        lines = Path(output, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["train_seconds"] for line in lines[1:]], usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="./ddp_mnist")
    parser.add_argument("--device", choices=list(TARGETS), default="cpu")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    args, data_flags = parser.parse_known_args()
    on_gpu = args.device == "cuda"
    peer = [sys.executable, str(Path(__file__).with_name("image_peer.py"))]
    contestants = {"PyTorch": peer + ["--compile"] * on_gpu, "ddp_mnist": [args.program]}

    seconds: dict[tuple[str, str], list[float]] = defaultdict(list)
    megabytes: dict[tuple[str, str], float] = defaultdict(float)
    with tempfile.TemporaryDirectory() as cifar:
        write_random_cifar(Path(cifar), 10240 if on_gpu else 1024)
        data = {"cnn": find_data(args.program, data_flags), "resnet18": cifar}
        for done in range(args.rounds):
            print(f"round {done + 1} of {args.rounds}", file=sys.stderr)
            for model, flags in FLAGS.items():
                common = f"--model {model} {flags} --epochs 3 --device {args.device}".split()
                for name, start in contestants.items():
                    times, peak = take_turn([*start, *common, "--data_dir", data[model]])
                    seconds[model, name] += times
                    megabytes[model, name] = max(megabytes[model, name], peak)

    print(f"{machine()}; {len(os.sched_getaffinity(0))} cores\n")
    heads = (f"{name}: seconds an epoch (range) | host memory" for name in contestants)
    row("", *heads, "speed (target)")
    row(*["---"] * 6)
    for model, target in TARGETS[args.device].items():
        cells = []
        for name in contestants:
            times = seconds[model, name]
            cells.append(f"{statistics.median(times):.3g} ({min(times):.3g} to {max(times):.3g})")
            cells.append(f"{megabytes[model, name]:.0f} MB")
        theirs, ours = (statistics.median(seconds[model, name]) for name in contestants)
        missed = ", missed" if round(theirs / ours, 2) < target else ""
        row(model, *cells, f"{theirs / ours:.2f}× ({target}{missed})")


if __name__ == "__main__":
    main()
