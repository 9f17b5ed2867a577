"""Times ddp_mnist and PyTorch DDP on 1, 2, 4, ... ranks of the SLURM job that it runs in.

jobs/bench.sbatch starts it. Each rank keeps its batch, so the work grows with the ranks.
"""

import argparse
import json
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from harness import (
    Result,
    at_least,
    caption_of,
    count_gpus,
    describe_machine,
    make_folder,
    output_of,
    print_table,
    require_gpu_for,
    version_of,
)
from slurm_jobs import JOBS

USUAL = ["mlp", "resnet18", "resnet50", "deit_tiny", "bert"]
MOST_SAMPLES = {"imagenet": 2**12}  # or else 2**18: every PyTorch rank holds them all


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--program", default="./ddp_mnist")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--precision", choices=["fp32", "tf32", "bf16"], default="fp32")
    parser.add_argument("--models", nargs="+", choices=list(JOBS), default=USUAL)
    parser.add_argument("--batch_size", "--batch-size", type=at_least(1), help="of a rank")
    parser.add_argument("--steps", type=at_least(1), help="of an epoch")
    parser.add_argument("--epochs", type=at_least(2), default=4, help="the first is not counted")
    parser.add_argument("--compile", action="store_true", help="put the peer under torch.compile")
    parser.add_argument("--output-dir", type=Path, help="on a file system that the nodes share")
    return parser.parse_args()


def launchers(hosts: list[str], tasks: int) -> Iterator[tuple[int, list[str]]]:
    """For each number of ranks, the srun that puts them on the fewest nodes."""
    per_node = math.ceil(tasks / len(hosts))
    for ranks in sorted({2**power for power in range(tasks.bit_length())} | {tasks}):
        nodes = hosts[: math.ceil(ranks / per_node)]
        options = {
            "nodes": len(nodes),
            "nodelist": ",".join(nodes),
            "ntasks": ranks,
            "ntasks-per-node": math.ceil(ranks / len(nodes)),
            "cpus-per-task": os.environ.get("SLURM_CPUS_PER_TASK", "1"),
            "kill-on-bad-exit": 1,
        }
        yield ranks, ["srun", *(f"--{name}={value}" for name, value in options.items())]


def measure(args: argparse.Namespace, hosts: list[str]) -> Iterator[dict[str, float | str]]:
    port = 10000 + int(os.environ["SLURM_JOB_ID"]) % 10000
    for model in args.models:
        usual = JOBS[model]
        batch, most = args.batch_size or usual.batch, MOST_SAMPLES.get(usual.files, 2**18)
        pytorch = usual.pytorch(hosts[0], port) + ["--compile"] * args.compile
        trainers = {"ddp_mnist": [args.program], "pytorch": pytorch}
        flags = f"--epochs {args.epochs} --precision {args.precision} --device {args.device}"
        alone: dict[str, float] = {}
        for ranks, srun in launchers(hosts, int(os.environ.get("SLURM_NTASKS", len(hosts)))):
            steps = max(1, min(args.steps or usual.steps, most // (ranks * batch)))
            job, samples = replace(usual, batch=batch, steps=steps), ranks * batch * steps
            row: dict[str, float | str] = {"model": model, "ranks": ranks, "batch_size": batch}
            with tempfile.TemporaryDirectory(dir=args.output_dir) as scratch:
                common = job.make_up(Path(scratch, "noise").absolute(), ranks) + flags.split()
                speeds = {}
                for name, trainer in trainers.items():
                    result = Result()
                    result.take_turn([*srun, *trainer, *common], Path(scratch))
                    row[f"{name}_samples_per_second"] = speeds[name] = samples / result.epoch
                    alone.setdefault(name, speeds[name])
                    row[f"{name}_efficiency"] = speeds[name] / (ranks * alone[name])
            yield row | {"ratio": speeds["ddp_mnist"] / speeds["pytorch"]}


def main() -> None:
    args = parse_flags()
    if "SLURM_JOB_NODELIST" not in os.environ:
        sys.exit("This needs a SLURM job. Submit it: sbatch jobs/bench.sbatch")
    for package in ["numpy", "torch", *["torchvision"] * ("resnet" in "".join(args.models))]:
        if not version_of(package):
            sys.exit(f"{sys.executable} has no {package}. Name one that has, by PYTHON=.")
    if args.device == "auto":
        args.device = "cuda" if count_gpus(args.program) else "cpu"
    require_gpu_for(args.precision, args.device)
    args.output_dir = args.output_dir or Path(f"runs/bench-{os.environ['SLURM_JOB_ID']}")
    make_folder(args.output_dir)
    os.environ.setdefault("OMP_NUM_THREADS", os.environ.get("SLURM_CPUS_PER_TASK", "1"))
    hosts = output_of("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
    machine = describe_machine(args.program, args.device, ["torch"])
    machine["precision"] = args.precision
    print(f"{caption_of(machine)}; on {args.device}, {len(hosts)} nodes\n")

    def cells() -> Iterator[list[str]]:
        """Each row is saved and printed at once, in case the job runs out of time."""
        rows = []
        for row in measure(args, hosts):
            rows.append(row)
            report = {"machine": machine, "device": args.device, "results": rows}
            (args.output_dir / "scaling.json").write_text(json.dumps(report, indent=1) + "\n")
            formats = ["{}", "{}", "{}", "{:.0f}", "{:.0%}", "{:.0f}", "{:.0%}", "{:.2f}"]
            yield list(map(str.format, formats, row.values()))

    heads = ["ddp_mnist: samples/s", "efficiency", "PyTorch DDP: samples/s", "efficiency"]
    print_table(["model", "ranks", "batch a rank", *heads, "ratio"], cells())


if __name__ == "__main__":
    main()
