"""Holds the cost model against two nodes whose link tc has slowed.

Run it as root: tests/system/two_node_slurm python3 bench/shaped_link.py
The model gets only what was measured apart: the link by `check`, and the compute by --no-sync.
"""

import argparse
import json
import math
import os
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from cost_model import PARAMETERS, all_reduce_seconds, step_seconds
from harness import Result, at_least, output_of, print_table, write_noise

# The data set, the batch of a rank, and the steps of an epoch.
CASES = [
    ("linear", "mnist", 64, 100),
    ("mlp", "mnist", 64, 20),
    ("mlp", "mnist", 1024, 10),
    ("resnet18", "cifar10", 256, 1),
]
WAYS = {"compute": "--no-sync", "plain": "--bucket-mb 1000", "overlap": "--bucket-mb 5"}


def shape(megabits: int, message_bytes: int) -> None:
    """A burst passes unslowed, so it must be small beside the message. But the smaller it is, the
    more of the nodes' own cores the shaping takes."""
    burst = max(message_bytes // 200, megabits * 10, 4000)
    limit = f"tbf rate {megabits}mbit burst {burst} latency 100ms"
    for node in ("node1", "node2"):
        output_of(*f"tc qdisc replace dev {node} root {limit}".split())


def check_link(trainer: list[str], message_bytes: int, scratch: Path) -> tuple[float, float]:
    """Seconds one way, and bytes a second of the all-reduce nearest in size to the message."""
    check = ["check", "--json", "--device", "cpu", "--dataset", "synthetic", "--output-dir"]
    report = json.loads(re.findall(r"\{.*\}", output_of(*trainer, *check, str(scratch)))[0])
    nearest = min(report["all_reduce"], key=lambda row: abs(math.log(row["bytes"] / message_bytes)))
    return report["links"][0]["latency_seconds"], nearest["bus_bandwidth"] * 1e9


def measure(program: str, megabits: int, rounds: int, scratch: Path) -> Iterator[list[object]]:
    cores = " ".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    own_core = f'cores=({cores}); exec taskset --cpu-list "${{cores[$SLURM_PROCID]}}" "$@"'
    srun = ["srun", "-N2", "-n2", "bash", "-c", own_core, "bash", program]
    for model, dataset, batch, steps in CASES:
        shape(megabits, 4 * PARAMETERS[model])
        latency, bandwidth = check_link(srun, 4 * PARAMETERS[model], scratch)
        link = f"{megabits} Mbit/s: {bandwidth / 1e6:.0f} MB/s, {latency * 1e6:.0f} µs"
        data = scratch / f"{megabits}-{model}-{batch}"
        write_noise(data, dataset, 2 * batch * steps)
        flags = f"--model {model} --dataset {dataset} --batch_size {batch} --device cpu --epochs 4"
        flags += " --momentum 0.9"  # so every way all-reduces gradients, and makes the same update
        ways = list(WAYS)[: 3 if model == "resnet18" else 2]  # the others fill no bucket early
        results: dict[str, Result] = defaultdict(Result)
        for way in ways * rounds:
            more = [*WAYS[way].split(), "--data_dir", str(data)]
            results[way].take_turn([*srun, *flags.split(), *more], scratch)
        compute = results["compute"].epoch / steps - all_reduce_seconds(1, 2, latency, bandwidth)
        total = all_reduce_seconds(PARAMETERS[model], 2, latency, bandwidth)
        for way in ways[1:]:
            predicted = step_seconds(compute, total, overlap=way == "overlap")
            measured = results[way].epoch / steps
            name = f"{model}, {batch}" + ", 5 MiB buckets" * (way == "overlap")
            times = (f"{1e3 * seconds:.4g}" for seconds in (compute, predicted, measured))
            yield [link, name, *times, f"{measured / predicted - 1:+.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--program", default="./ddp_mnist")
    parser.add_argument("--megabits", type=at_least(1), nargs="+", default=[250, 1000, 4000])
    parser.add_argument("--rounds", type=at_least(1), default=2)
    args = parser.parse_args()
    if os.environ.get("SLURM_CONF") != "/run/slurm-test/slurm.conf":
        sys.exit("This changes the network, so it runs only under tests/system/two_node_slurm.")
    if len(os.sched_getaffinity(0)) < 2:
        sys.exit("This needs two cores, one for each node.")
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        heads = ["link, by `check`", "model, batch", "compute, ms", "predicted", "measured", "off"]
        parts = (measure(args.program, rate, args.rounds, Path(scratch)) for rate in args.megabits)
        print_table(heads, (row for part in parts for row in part))


if __name__ == "__main__":
    main()
