"""Times a step on two ranks with and without the flags that change what goes between them.

The ways take turns. Each figure is a way's median epoch over that of the run with no flag.
"""

import argparse
import shlex
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from harness import Result, at_least, print_table, write_noise

# The flags, the data, the batch of a rank, and the steps of an epoch.
CASES = {
    "linear": ("", "mnist", 64, 500),
    "mlp": ("--model mlp", "mnist", 64, 500),
    "mlp-adamw": ("--model mlp --optimizer adamw", "mnist", 64, 500),
    "resnet18": ("--model resnet18 --dataset cifar10 --optimizer adam", "cifar10", 64, 4),
    "deit_tiny": ("--model deit_tiny_patch16_224 --optimizer adamw", "imagenet", 8, 2),
}
WAYS = ["--reproducible", "--verify-every", "--shard-optimizer", "--grad-dtype=bf16"]


def measure(args: argparse.Namespace, scratch: Path) -> Iterator[list[object]]:
    for name in args.cases:
        flags, dataset, batch, steps = CASES[name]
        write_noise(scratch / name, dataset, 2 * batch * steps)
        command = [*shlex.split(args.launcher), args.program, *flags.split()]
        command += f"--device cpu --threads 1 --epochs 4 --batch_size {batch}".split()
        command += ["--data_dir", str(scratch / name)]
        period = min(steps, 100)
        results: dict[str, Result] = defaultdict(Result)
        for _ in range(args.rounds):
            for way in ["", *args.ways]:
                more = [way, str(period)] if way == "--verify-every" else way.split()
                results[way].take_turn([*command, *more], scratch)
        plain = results.pop("")
        row: list[object] = [name, f"{1e3 * plain.epoch / steps:.3g} ms"]
        for way, result in results.items():
            # Where an epoch is under 100 steps, its one verification is spread over 100.
            cost = (result.epoch / plain.epoch - 1) * (period / 100 if "verify" in way else 1)
            row.append(f"{cost:+.1%}")
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="./ddp_mnist")
    parser.add_argument("--launcher", default="mpiexec -n 2", help="must start two ranks")
    parser.add_argument("--rounds", type=at_least(1), default=3)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--way", dest="ways", action="append", help="as --way=--reproducible")
    args = parser.parse_args()
    args.ways = args.ways or WAYS
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        print_table(["model", "a step", *args.ways], measure(args, Path(scratch)))


if __name__ == "__main__":
    main()
