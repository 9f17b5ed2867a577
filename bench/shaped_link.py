"""Trains on two nodes whose link tc slows until an all-reduce takes half of a step's compute.

Run it as root: tests/system/two_node_slurm python3 bench/shaped_link.py
The cost model gets only what was measured apart: the link by `check`, and the compute by --no-sync.
"""

import argparse
import json
import math
import os
import re
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from cost_model import MODELS, all_reduce_seconds, step_seconds, usual_bucket_mb
from harness import Result, at_least, output_of, print_table
from slurm_jobs import JOBS

BATCHES = {"resnet18": 512, "deit_tiny": 16, "bert": 32}  # about a second's work for one core
STEPS = 2


def shape(bytes_a_second: float | None) -> None:
    """A burst passes unslowed, so it is small beside a bucket."""
    limit = "pfifo"
    if bytes_a_second:
        limit = f"tbf rate {bytes_a_second:.0f}bps burst 128k latency 100ms"
    for node in ("node1", "node2"):
        output_of(*f"tc qdisc replace dev {node} root {limit}".split())


def all_reduce_by_check(trainer: list[str], parameters: int, scratch: Path) -> float:
    """In seconds, from the latency and from the all-reduce nearest in size."""
    check = ["check", "--json", "--device", "cpu", "--dataset", "synthetic", "--output-dir"]
    report = json.loads(re.findall(r"\{.*\}", output_of(*trainer, *check, str(scratch)))[0])
    sizes = report["all_reduce"]
    nearest = min(sizes, key=lambda row: abs(math.log(row["bytes"] / (4 * parameters))))
    latency = report["links"][0]["latency_seconds"]
    return all_reduce_seconds(parameters, 2, latency, nearest["bus_bandwidth"] * 1e9)


def measure(name: str, args: argparse.Namespace, scratch: Path) -> list[object]:
    cores = " ".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    own_core = f'cores=({cores}); exec taskset --cpu-list "${{cores[$SLURM_PROCID]}}" "$@"'
    srun = ["srun", "-N2", "-n2", "bash", "-c", own_core, "bash"]
    model, job = MODELS[name], replace(JOBS[name], batch=BATCHES[name], steps=STEPS)
    flags = [*job.make_up(scratch / name, ranks=2), "--device", "cpu", "--epochs", "4"]
    ours, pytorch = [*srun, args.program], [*srun, *job.pytorch("node1", 29500)]
    bucket_mb = usual_bucket_mb(model)
    results: dict[str, Result] = defaultdict(Result)

    def take_turn(way: str, command: list[str], rate: float | None) -> None:
        shape(rate)
        results[way].take_turn([*command, *flags], scratch)

    take_turn("compute", [*ours, "--no-sync"], None)
    copying = all_reduce_by_check(ours, model.parameters, scratch)
    wanted = results["compute"].epoch / STEPS / 2
    rate, all_reduce = 4 * model.parameters / wanted, wanted
    for _ in range(2):  # the second try makes up for what TCP and MPI add
        rate *= all_reduce / wanted
        shape(rate)
        all_reduce = all_reduce_by_check(ours, model.parameters, scratch)
    for _ in range(args.rounds):
        take_turn("free", ours, None)
        take_turn("slowed", ours, rate)
        take_turn("compute", [*ours, "--no-sync"], None)
        for size in [] if args.no_pytorch else [25, round(bucket_mb)]:
            take_turn(f"pytorch {size}", [*pytorch, f"--bucket-mb={size}"], rate)
    seconds = {way: result.epoch / STEPS for way, result in results.items()}
    compute, free, slowed = (seconds.pop(way) for way in ("compute", "free", "slowed"))
    predicted = step_seconds(model, compute, all_reduce, bucket_mb, copying)
    peer = min(seconds.values(), default=math.nan)
    return [
        *(name, f"{8 * rate / 1e6:.0f}"),
        *(f"{1e3 * time:.0f}" for time in (compute, all_reduce, free, slowed)),
        *(f"{free / slowed:.0%}", f"{1e3 * predicted:.0f}", f"{slowed / predicted - 1:+.0%}"),
        *(f"{1e3 * peer:.0f}", f"{peer / slowed:.2f}"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--program", default="./ddp_mnist")
    parser.add_argument("--models", nargs="+", choices=list(BATCHES), default=list(BATCHES))
    parser.add_argument("--rounds", type=at_least(1), default=2)
    parser.add_argument("--no-pytorch", action="store_true")
    args = parser.parse_args()
    if os.environ.get("SLURM_CONF") != "/run/slurm-test/slurm.conf":
        sys.exit("This changes the network, so it runs only under tests/system/two_node_slurm.")
    if len(os.sched_getaffinity(0)) < 2:
        sys.exit("This needs two cores, one for each node.")
    heads = ["model", "Mbit/s", "compute", "all-reduce", "step, free link", "step, slowed link"]
    heads += ["speed kept", "predicted", "off", "PyTorch DDP, slowed link", "ratio"]
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        print("Times are in milliseconds.\n")
        print_table(heads, (measure(name, args, Path(scratch).absolute()) for name in args.models))


if __name__ == "__main__":
    main()
