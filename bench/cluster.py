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
from pathlib import Path

from harness import (
    Result,
    at_least,
    caption_of,
    count_gpus,
    describe_machine,
    make_folder,
    output_of,
    peer,
    print_table,
    require_gpu_for,
    version_of,
    write_noise,
)

# The data set, the batch of a rank, and the steps of an epoch.
MODELS = {"mlp": ("mnist", 64, 300), "resnet18": ("cifar10", 256, 10)}
MOST_SAMPLES = 2**18  # every PyTorch rank holds them all
AS_TORCHRUN = 'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID exec "$@"'


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--program", default="./ddp_mnist")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--precision", choices=["fp32", "tf32", "bf16"], default="fp32")
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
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
    pytorch = ["env", f"MASTER_ADDR={hosts[0]}", f"MASTER_PORT={port}"]
    pytorch += ["sh", "-c", AS_TORCHRUN, "sh", sys.executable, peer("pytorch")]
    pytorch += ["--compile"] * args.compile
    trainers = {"ddp_mnist": [args.program], "pytorch": pytorch}
    for model in args.models:
        dataset, batch, steps = MODELS[model]
        batch, steps = args.batch_size or batch, args.steps or steps
        flags = f"--model {model} --dataset {dataset} --batch_size {batch} --epochs {args.epochs}"
        flags += f" --precision {args.precision}"
        alone: dict[str, float] = {}
        for ranks, srun in launchers(hosts, int(os.environ.get("SLURM_NTASKS", len(hosts)))):
            samples = ranks * batch * max(1, min(steps, MOST_SAMPLES // (ranks * batch)))
            row: dict[str, float | str] = {"model": model, "ranks": ranks, "batch_size": batch}
            with tempfile.TemporaryDirectory(dir=args.output_dir) as scratch:
                data = Path(scratch, "noise").absolute()
                write_noise(data, dataset, samples)
                common = [*flags.split(), "--device", args.device, "--data_dir", str(data)]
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
    for package in ["numpy", "torch", *["torchvision"] * ("resnet18" in args.models)]:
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
