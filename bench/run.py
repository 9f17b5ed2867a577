"""Times ddp_mnist beside PyTorch and JAX on this machine: on its GPU, if it has one.

Contestants take turns, so that a busy moment slows all alike. The workloads fix the model and
its flags; bench/contest.py lists them.
"""

import argparse
import gzip
import json
import os
import re
import shutil
import sys
import tempfile
from collections import defaultdict
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import contest
from contest import Contestant, Workload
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

Results = dict[str, dict[str, Result]]  # by workload and contestant


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--program", default="./ddp_mnist")
    parser.add_argument("--mpiexec", default="mpiexec")
    parser.add_argument("--fma-peak", default="build/release/fma_peak", metavar="PROGRAM")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--precision", choices=["fp32", "tf32", "bf16"], default="fp32")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="try the GPU contest with ddp_mnist_emulated as --program, and the peers on the CPU",
    )
    parser.add_argument("--rounds", type=at_least(1), default=3)
    parser.add_argument("--epochs", type=at_least(2), help="in place of each workload's own")
    parser.add_argument("--images", type=at_least(2), help="for the workloads that make theirs up")
    parser.add_argument("--output-dir", type=Path, default=Path("runs/bench"))
    workloads = [*contest.DENSE, *contest.larger(on_gpu=False)]
    parser.add_argument("--workloads", nargs="+", choices=workloads)
    names = contest.contestants("", "", on_gpu=False) | contest.contestants("", "", on_gpu=True)
    parser.add_argument("--contestants", nargs="+", choices=list(names), default=list(names))
    for flag in ("--data_dir", "--dataset", "--mirror"):
        spellings = dict.fromkeys([flag, flag.replace("_", "-")])
        parser.add_argument(*spellings, action="append", default=[], help="as for ddp_mnist")
    return parser.parse_args()


def physical_cores() -> list[int]:
    """One hardware thread of each core that this process may use."""
    threads: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        threads.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    return list(threads.values())


def able(entries: dict[str, Contestant], devices: int) -> dict[str, Contestant]:
    """Says who cannot take part."""
    for name, entry in list(entries.items()):
        lacking = [f"the package {need}" for need in entry.needs if not version_of(need)]
        lacking += ["a second core or GPU"] if entry.devices > devices else []
        if lacking:
            print(f"NOT RUN: {entries.pop(name).title} needs {lacking[0]}.\n")
    return entries


def unpack_for_torchvision(data: Path, root: Path) -> None:
    """As its own download leaves the files. The others read them as they are."""
    raw = root / "MNIST/raw"
    raw.mkdir(parents=True)
    for file in data.glob("*idx?-ubyte*"):
        name = file.name.removesuffix(".gz").replace(".idx", "-idx")
        opener: Any = gzip.open if file.suffix == ".gz" else open
        with opener(file, "rb") as source, (raw / name).open("wb") as unpacked:
            shutil.copyfileobj(source, unpacked)


def compete(
    args: argparse.Namespace,
    workloads: dict[str, Workload],
    entries: dict[str, Contestant],
    data: Path,
) -> tuple[Results, float]:
    """Also returns the peak FLOP/s of one core or GPU."""
    on_gpu, cores = args.device == "cuda", physical_cores()

    def pinned(devices: int) -> list[str]:
        return ["taskset", "--cpu-list", ",".join(map(str, cores[:devices]))]

    def flags_for(command: list[str]) -> list[str]:
        device = "cpu" if args.rehearse and command[0] == sys.executable else args.device
        return ["--device", device, "--precision", args.precision]

    probe = [sys.executable, str(Path(__file__).with_name("gpu_peak.py"))]
    probe = [*probe, *flags_for(probe)] if on_gpu else [*pinned(1), args.fma_peak]
    results: Results = {name: defaultdict(Result) for name in workloads}
    peak = 0.0
    wants_peak = not args.rehearse or any(load.flops(28 * 28) for load in workloads.values())
    with tempfile.TemporaryDirectory(dir=args.output_dir) as folder:
        scratch = Path(folder)
        unpack_for_torchvision(data, scratch)
        for name, workload in workloads.items():
            if workload.files:
                workload.make_up(scratch / name, args.rehearse, args.images)
            if workload.teacher:
                output_of(*workload.teacher_command(args.program, scratch / name))
        for done in range(args.rounds):
            if wants_peak:
                peak = max(peak, float(output_of(*probe).split()[-1]))
            for name, workload in workloads.items():
                print(f"round {done + 1} of {args.rounds}: {name}", file=sys.stderr)
                for key in filter(entries.__contains__, workload.entrants.split()):
                    files = scratch if key == "tutorial" else data
                    files = scratch / name if workload.files else files
                    command = workload.command(entries[key], files)
                    if on_gpu and not workload.cpu_only:
                        command += flags_for(command)
                    else:
                        command = [*pinned(entries[key].devices), *command, "--device", "cpu"]
                    results[name][key].take_turn(command, scratch)
                    # At once, since a later contestant may fail or the time run out.
                    figure = f"{results[name][key].epoch:.3g} s an epoch"
                    print(
                        f"  {entries[key].title}: {'ran' if args.rehearse else figure}",
                        file=sys.stderr,
                    )
    return results, peak


def table_row(row: dict[str, Any]) -> list[object]:
    ratio, share = row["times_ours"], row["share_of_peak"]
    return [
        *(row["workload"], row["contestant"], row["devices"]),
        "{:.3g} ({:.3g} to {:.3g})".format(row["median"], *row["quartiles"]),
        f"{ratio:.2f}" if ratio else "",
        f"{row['accuracy']:.3f}",
        f"{row['command_median']:.3g}",
        f"{row['megabytes']:.0f}",
        f"{share:.0%}" if share else "",
    ]


def print_time_splits(results: Results, entries: dict[str, Contestant]) -> None:
    """Of our last turns, each beside the quickest whole command of a peer on the same devices."""
    rows: list[dict[str, str]] = []
    for name, runs in results.items():
        for key, run in runs.items():
            peers = [
                other.command
                for rival, other in runs.items()
                if entries[rival].needs and entries[rival].rival == key
            ]
            if run.split:
                rows.append(
                    {"workload": name, "seconds of": entries[key].title}
                    | {activity: f"{seconds:.2f}" for activity, seconds in run.split.items()}
                    | {"command to exit": f"{run.command_seconds[-1]:.2f}"}
                    | {"the quickest peer's": f"{min(peers):.2f}" if peers else ""}
                )
    if rows:
        print()
        print_table(list(rows[0]), [list(row.values()) for row in rows])


def judge(target: contest.Target, results: Results, entries: dict[str, Contestant]) -> Any:
    """None where its contestants did not run."""
    ran = results.get(target.workload, {})
    if not (measured := target.measure(ran)):
        return None
    rival, ratio = measured
    memory, most = ran[target.faster].megabytes / ran[rival].megabytes, target.most_memory
    return {
        "workload": target.workload + ", command to exit" * target.whole_command,
        "speed of": entries[target.faster].title,
        "against": entries[rival].title,
        "ratio": round(ratio, 2),
        "target": target.least,
        "verdict": "met" if ratio >= target.least else "missed",
        "memory ratio": most and round(memory, 2),
        "memory target": most,
        "memory verdict": most and ("met" if memory <= most else "missed"),
    }


def main() -> None:
    args = parse_flags()
    gpus = count_gpus(args.program)
    if args.device == "auto":
        args.device = "cuda" if gpus else "cpu"
    on_gpu = args.device == "cuda"
    if on_gpu and not gpus:
        sys.exit(f"{args.program} sees no GPU. Leave --device out to measure the CPU.")
    require_gpu_for(args.precision, args.device)
    if args.rehearse != (on_gpu and args.program.endswith("_emulated")):
        sys.exit(
            "The emulator only rehearses. Give both --rehearse and --program ./ddp_mnist_emulated."
        )
    data_flags = {"data_dir": args.data_dir, "dataset": args.dataset, "mirror": args.mirror}
    words = [f"--{flag}={value}" for flag, values in data_flags.items() for value in values]
    found = output_of(args.program, "download", *words)
    shape = re.search(r"^data: (\d+) training .* of 28x28, from (.*)$", found, re.MULTILINE)
    if not shape or not any(Path(shape[2]).glob("t10k-images?idx3-ubyte*")):
        sys.exit(f"{found}The peers read IDX files like MNIST's. Give --data_dir such a folder.")
    samples, data = int(shape[1]), Path(shape[2])
    make_folder(args.output_dir)

    known = contest.DENSE | contest.larger(on_gpu, args.rehearse)
    if args.epochs:
        known = {name: replace(load, epochs=args.epochs) for name, load in known.items()}
    workloads = {name: known[name] for name in args.workloads or [*contest.DENSE, *contest.OF_TEXT]}
    wanted = {key for load in workloads.values() for key in load.entrants.split()}
    entries = contest.contestants(args.program, args.mpiexec, on_gpu, args.rehearse)
    entries = {key: entries[key] for key in entries if key in wanted and key in args.contestants}
    entries = able(entries, gpus if on_gpu else len(physical_cores()))
    for name, workload in list(workloads.items()):
        if entries.keys().isdisjoint(workload.entrants.split()):
            problem = f"No contestant is left for {name}. It takes: {workload.entrants}."
            if args.workloads or name in contest.DENSE:
                sys.exit(problem)
            print(f"NOT RUN: {problem}\n")
            del workloads[name]
    results, peak = compete(args, workloads, entries, data)

    if any(load.files == "short-text" for load in workloads.values()):
        print("In the workloads named short, half of each sample is padding. The peer pads.\n")
    rows = []
    for name, runs in results.items():
        for key, run in runs.items():
            entry, ours = entries[key], runs.get(entries[key].rival)
            flops = samples * workloads[name].flops(28 * 28)
            rows.append(
                {"workload": name, "contestant": entry.title, "devices": entry.devices}
                | {"median": run.epoch, "quartiles": run.quartiles, "command_median": run.command}
                | {"times_ours": run.epoch / ours.epoch if ours and ours is not run else None}
                | {"share_of_peak": flops / run.epoch / (peak * entry.devices) if flops else None}
                | asdict(run)
            )
    targets = contest.ratio_targets(on_gpu, args.precision)
    verdicts = [verdict for target in targets if (verdict := judge(target, results, entries))]
    device = "cpu" if args.rehearse else args.device
    machine = describe_machine(args.program, device, ["torch", "jax", "timm"])
    machine["precision"] = args.precision
    if not version_of("timm") and not workloads.keys().isdisjoint(contest.VITS):
        machine["timm"] = "NOT INSTALLED, so PyTorch's DeiT is the twin in bench/torch_vit.py"
    if args.rehearse:
        machine = {"REHEARSAL": "in emulation, so no figure here is a GPU's"} | machine
        verdicts = [verdict | {"ratio": None, "verdict": "not judged"} for verdict in verdicts]
    if peak:
        unit = "GPU" if device == "cuda" else "core"
        machine["measured peak"] = f"{peak / 1e9:.0f} GFLOP/s a {unit}"
    caption = caption_of(machine)

    print(f"{caption}; {args.rounds} rounds\n")
    heads = ["workload", "contestant", "GPUs" if on_gpu else "cores"]
    heads += ["seconds an epoch (quartiles)", "times ours", "accuracy", "seconds to exit", "MB"]
    print_table([*heads, "of peak"], map(table_row, rows))
    print_time_splits(results, entries)
    if verdicts:
        print()
        heads = [head for head in verdicts[0] if any(verdict[head] for verdict in verdicts)]
        print_table(heads, ([verdict[head] or "" for head in heads] for verdict in verdicts))
    report = {"machine": machine, "data": str(data), "results": rows, "targets": verdicts}
    (args.output_dir / "bench.json").write_text(json.dumps(report, indent=1) + "\n")

    if version_of("matplotlib"):
        from plot import draw  # only now: a child's peak memory starts from its parent's size

        panels = {
            name: {entries[key].title: run.epoch for key, run in runs.items() if key != "crowd"}
            for name, runs in list(results.items())[:2]
        }
        panels = {name: bars for name, bars in panels.items() if bars}
        draw(panels, caption, args.output_dir / "bench.svg")
    else:
        print("\nNOT DRAWN: the plot needs the package matplotlib.")
    print(f"results: {args.output_dir}", file=sys.stderr)


if __name__ == "__main__":
    main()
