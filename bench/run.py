"""Times ddp_mnist beside PyTorch on this machine, and prints the ratios as Markdown tables.

Contestants take turns, so that a busy moment slows all alike. Flags that are not listed here, such
as --data_dir and --dataset, go to `ddp_mnist download`.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

MODELS = ["linear", "mlp"]

# The slower, the faster, and the least ratio of their times that each model aims for.
Targets = list[tuple[str, str, list[float]]]
TARGETS: dict[str, Targets] = {
    "cpu": [
        ("PyTorch, one core", "one core", [10, 2]),
        ("PyTorch DDP, two ranks", "two ranks", [20, 6]),
        ("one core", "two cores, one rank", [1, 1]),
        ("one core", "two ranks", [1, 1]),
        ("two ranks", "four ranks on two cores", [0.2, 0.2]),
    ],
    "cuda": [
        ("PyTorch, eager", "one GPU", [10, 10]),
        ("PyTorch, CUDA graph", "one GPU", [1.5, 1.5]),
    ],
}


@dataclass
class Contestant:
    cores: int
    command: list[str]
    epochs: dict[str, int]  # in a turn, by model


@dataclass
class Result:
    seconds: list[float] = field(default_factory=list)
    accuracy: float = 0


def contestants(program: str, mpiexec: str, device: str) -> dict[str, Contestant]:
    peer = str(Path(__file__).with_name("pytorch_peer.py"))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    few, many = {"linear": 3, "mlp": 3}, {"linear": 20, "mlp": 3}
    if device == "cuda":
        return {
            "PyTorch, eager": Contestant(2, [sys.executable, peer], few),
            "PyTorch, CUDA graph": Contestant(2, [sys.executable, peer, "--graph"], many),
            "one GPU": Contestant(2, [program], many),
        }
    return {
        "PyTorch, one core": Contestant(1, [sys.executable, peer], few),
        "one core": Contestant(1, [program], many),
        "two cores, one rank": Contestant(2, [program], many),
        "PyTorch DDP, two ranks": Contestant(2, [*torchrun, peer], few),
        "two ranks": Contestant(2, [mpiexec, "-n", "2", program], many),
        "four ranks on two cores": Contestant(2, [mpiexec, "-n", "4", program], many),
    }


def execute(command: list[str]) -> str:
    """Returns the command's stderr, or ends the benchmark with it."""
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{process.stderr}")
    return process.stderr


def find_data(program: str, flags: list[str]) -> str:
    """Downloads the data set if need be, and returns its folder."""
    found = execute([program, "download", *flags])
    return str(re.findall(r"^data: .*?, from (.*)$", found, re.MULTILINE)[0])


def machine() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{names[0] if names else os.uname().machine}; PyTorch {version('torch')}"


def row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |")


def take_turn(contestant: Contestant, model: str, common: list[str], result: Result) -> None:
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[: contestant.cores]))
    with tempfile.TemporaryDirectory() as output:
        flags = ["--model", model, "--epochs", str(contestant.epochs[model])]
        flags += [*common, "--output-dir", output]
        execute(["taskset", "--cpu-list", cores, *contestant.command, *flags])
        lines = Path(output, "metrics.jsonl").read_text().splitlines()
    epochs = [json.loads(line) for line in lines]
    result.seconds += [epoch["train_seconds"] for epoch in epochs[1:]]  # the first warms up
    result.accuracy = epochs[2]["test_accuracy"]


def report(names: list[str], aims: Targets, results: dict[tuple[str, str], Result]) -> None:
    def median(name: str, model: str) -> float:
        return statistics.median(results[name, model].seconds)

    row("", *(f"{model}: seconds an epoch (quartiles) | accuracy" for model in MODELS))
    row(*["---"] * (1 + 2 * len(MODELS)))
    for name in names:
        cells = []
        for result in (results[name, model] for model in MODELS):
            low, middle, high = statistics.quantiles(result.seconds, method="inclusive")
            cells += [f"{middle:.3g} ({low:.3g} to {high:.3g})", f"{result.accuracy:.3f}"]
        row(name, *cells)

    print()
    row("speed of", "against", *(f"{model} (target)" for model in MODELS))
    row(*["---"] * (2 + len(MODELS)))
    for slower, faster, targets in aims:
        cells = []
        for model, target in zip(MODELS, targets, strict=True):
            ratio = median(slower, model) / median(faster, model)
            cells.append(f"{ratio:.2f}× ({target}{', missed' if round(ratio, 2) < target else ''})")
        row(faster, slower, *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="./ddp_mnist")
    parser.add_argument("--mpiexec", default="mpiexec")
    parser.add_argument("--device", choices=list(TARGETS), default="cpu")
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 100), metavar="N")
    args, data_flags = parser.parse_known_args()
    if len(os.sched_getaffinity(0)) < 2:
        sys.exit("The benchmark needs two cores.")
    data = find_data(args.program, data_flags)

    entries = contestants(args.program, args.mpiexec, args.device)
    common = ["--data_dir", data, "--device", args.device]
    results: dict[tuple[str, str], Result] = defaultdict(Result)
    for done in range(args.rounds):
        print(f"round {done + 1} of {args.rounds}", file=sys.stderr)
        for model in MODELS:
            for name, contestant in entries.items():
                take_turn(contestant, model, common, results[name, model])

    print(f"{machine()}; data from {data}\n")
    report(list(entries), TARGETS[args.device], results)


if __name__ == "__main__":
    main()
