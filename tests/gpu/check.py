"""Tries the CUDA backend on this host's GPUs, and writes one report. `make gpu-check` runs it."""

import argparse
import json
import os
import random
import re
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from safetensors.numpy import load_file, save_file

BUDGET_SECONDS = 470
TOLERANCE = 1e-5  # as against PyTorch, after the same 20 steps

RECIPES = [
    "--model linear --lr 0.05",
    "--model mlp --lr 0.05",
    "--model mlp --optimizer adam --weight-decay 0.1 --bucket-mb 0",
]


def write_small_data(folder):
    folder.mkdir()
    for split, count in [("train", 24), ("t10k", 4)]:
        images = struct.pack(">4I", 0x803, count, 12, 12) + random.Random(0).randbytes(count * 144)
        labels = struct.pack(">2I", 0x801, count) + bytes(i % 4 for i in range(count))
        (folder / f"{split}-images-idx3-ubyte").write_bytes(images)
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(labels)


class Failed(Exception):
    def __init__(self, what, output=""):
        super().__init__(f"{what}\n{output[-4000:]}".strip())
        self.output = output


class Skipped(Exception):
    pass


class Checks:
    """Each check returns lines for the report, or raises."""

    def __init__(self, args, scratch):
        self.args = args
        self.scratch = scratch
        self.deadline = time.monotonic() + BUDGET_SECONDS
        if not args.rehearse:
            self.deadline -= args.seconds_spent
        self.gpus = 0

    def run(self, *command, limit=120):
        limit = min(limit, self.deadline - time.monotonic())
        if limit < 1:
            raise Failed("No time was left for this. Run it again: the build is kept.")
        words = [str(word) for word in command]
        pipe = subprocess.PIPE
        with subprocess.Popen(
            words, stdout=pipe, stderr=pipe, text=True, start_new_session=True
        ) as process:
            try:
                out, err = process.communicate(timeout=limit)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                out, err = process.communicate()
                err += f"\nIt was stopped after {limit:.0f} s."
        if process.returncode != 0:
            raise Failed(f"{' '.join(words)}\nstatus {process.returncode}", out + err)
        return out

    def train(self, flags, launcher=(), small=False):
        """Returns the weights, and the best epoch's accuracy."""
        data = self.scratch / "small" if small else self.args.data
        if small and not data.exists():
            write_small_data(data)
        words = ["--data_dir", data, "--output-dir", self.scratch, "--overwrite"]
        self.run(*launcher, self.args.program, *words, "--timeout", "60", *flags.split())
        epochs = map(json.loads, (self.scratch / "metrics.jsonl").read_text().splitlines())
        return load_file(self.scratch / "model.safetensors"), max(
            e["test_accuracy"] for e in epochs
        )

    def compare(self, label, weights, expected, tolerance):
        differences = [abs(weights[name] - tensor).max() for name, tensor in expected.items()]
        line = f"{label}: weights differ by {max(differences):.1e}"
        if not all(difference <= tolerance for difference in differences):
            raise Failed(line)
        return line

    def machine(self):
        version = self.run(self.args.program, "--version")
        self.gpus = int(re.search(r"GPUs: (\d+)", version)[1])
        if self.gpus == 0:
            raise Failed(version + "`make gpu-check REHEARSE=1` runs what needs no GPU.")
        yield from version.splitlines()
        if not self.args.rehearse and shutil.which("nvidia-smi"):
            query = "--query-gpu=name,compute_cap,memory.total,driver_version"
            yield from self.run("nvidia-smi", query, "--format=csv,noheader").splitlines()
        self.run(self.args.program, "download", "--data_dir", self.args.data)

    def operations(self):
        output = self.run(self.args.operations)
        if "no operation is tested" in output:
            raise Failed(output)
        yield from (line for line in output.splitlines() if re.search("PASSED|SKIPPED", line))

    def sanitize(self, mode):
        if self.args.rehearse:
            raise Skipped("it needs a GPU")
        tool = shutil.which("compute-sanitizer") or shutil.which(
            "/usr/local/cuda/bin/compute-sanitizer"
        )
        if tool is None:
            raise Skipped("compute-sanitizer is not on the PATH")
        command = [tool, "--tool", mode, "--error-exitcode", "1"]
        if mode == "racecheck":  # it is slow, and cuBLAS's kernels are not ours to fix
            modern = "--kernel-name " in self.run(tool, "--help")
            command += ["--kernel-name" if modern else "--kernel-regex", "kns=ddp"]
        try:
            yield self.run(*command, self.args.operations, limit=70).splitlines()[-1]
        except Failed as failure:
            if "Device not supported" in failure.output:
                raise Skipped("compute-sanitizer does not support this GPU or sandbox") from None
            raise

    def memcheck(self):
        return self.sanitize("memcheck")

    def racecheck(self):
        return self.sanitize("racecheck")

    def training_against_the_cpu(self):
        for recipe in RECIPES:
            flags = f"{recipe} --max-steps 20"
            cpu, _ = self.train(f"{flags} --device cpu")
            graph, _ = self.train(f"{flags} --device cuda")
            yield self.compare(f"`{recipe}`", graph, cpu, TOLERANCE)
        again, _ = self.train(f"{flags} --device cuda")
        yield self.compare("the same run again", again, graph, 0)
        eager, _ = self.train(f"{flags} --device cuda --reference")
        yield self.compare("the same with `--reference`", eager, cpu, TOLERANCE)

    def steady_resnet(self):
        """Weights that keep every ReLU far from zero, where rounding could switch it."""
        weights, _ = self.train("--model resnet18 --device cpu --lr 0 --max-steps 1", small=True)
        for name in [name for name in weights if name.endswith("running_mean")]:
            weights[name.replace("running_mean", "weight")][:] = 0.05
            bias = weights[name.replace("running_mean", "bias")]
            bias[0::2], bias[1::2] = 0.4, -0.4
        save_file(weights, self.scratch / "steady.st")
        return self.scratch / "steady.st"

    def convolutions_against_the_cpu(self):
        for model, more in [
            ("cnn", "--augment crop,flip"),
            ("resnet18", f"--init {self.steady_resnet()}"),
        ]:
            flags = f"--model {model} {more} --batch_size 8 --max-steps 3"
            cpu, _ = self.train(f"{flags} --device cpu", small=True)
            try:
                graph, _ = self.train(f"{flags} --device cuda", small=True)
            except Failed as failure:
                if "has no cuDNN" in str(failure):
                    raise Skipped("this build has no cuDNN") from None
                raise
            yield self.compare(model, graph, cpu, TOLERANCE)
            again, _ = self.train(f"{flags} --device cuda", small=True)
            yield self.compare("the same run again", again, graph, 0)

    def accuracy(self):
        if self.args.rehearse:
            raise Skipped("whole epochs take too long in emulation")
        mlp = "--model mlp --optimizer adamw --precision"
        cnn = "--model cnn --optimizer adamw --epochs 3 --precision"
        runs = [("--model linear", 0.89), (f"{mlp} fp32", 0.973), (f"{cnn} fp32", 0.984)]
        for precision in ["tf32", "bf16"]:
            runs += [(f"{mlp} {precision}", 0.97), (f"{cnn} {precision}", 0.98)]
        for flags, least in runs:
            try:
                _, best = self.train(f"{flags} --device cuda")
            except Failed as failure:
                if not re.search("need compute capability|has no cuDNN", str(failure)):
                    raise
                yield f"`{flags}`: NOT RUN, since this GPU or build lacks it"
                continue
            line = f"`{flags}`: {best:.4f} in the best epoch (at least {least})"
            if best < least:
                raise Failed(line)
            yield line

    def several_gpus(self):
        if self.gpus < 2:
            raise Skipped("this host has one GPU, so NCCL is not tested")
        flags = f"{RECIPES[1]} --max-steps 20 --global-batch-size 64"
        cpu, _ = self.train(f"{flags} --device cpu")
        most = 3 if self.args.rehearse else self.gpus
        for ranks, more in [(2, "--reference"), (2, "--bucket-mb 0"), (most, "--bucket-mb 25")]:
            launcher = [self.args.mpiexec, "-n", ranks]
            weights, _ = self.train(f"{flags} --device cuda {more}", launcher)
            yield self.compare(f"{ranks} ranks, `{more}`", weights, cpu, TOLERANCE)

    def benchmark(self, workloads="linear mlp", rounds=2):
        if self.args.rehearse:
            raise Skipped("emulation says nothing about speed")
        script = Path(__file__).parents[2] / "bench/run.py"
        flags = ["--program", self.args.program, "--data_dir", self.args.data, "--rounds", rounds]
        flags += ["--output-dir", self.scratch, "--workloads", *workloads.split()]
        flags += ["--contestants", "ours", "pytorch", "graph", "inductor"]
        tables = self.run(sys.executable, script, "--device", "cuda", *flags, limit=200)
        yield "\n" + tables
        if "missed" in tables:
            raise Failed("A speed target was missed.")

    def benchmark_of_convolutions(self):
        return self.benchmark("cnn resnet18", rounds=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ["program", "operations", "mpiexec", "data", "report"]:
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--seconds-spent", type=int, default=0, help="on the build")
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()

    verdicts = []
    with tempfile.TemporaryDirectory() as scratch, args.report.open("w", buffering=1) as report:

        def say(text):
            print(text, flush=True)
            print(text, file=report)

        say("# A rehearsal in emulation, not a GPU run" if args.rehearse else "# GPU check")
        checks = Checks(args, Path(scratch))
        for check in [
            checks.machine,
            checks.operations,
            checks.memcheck,
            checks.racecheck,
            checks.training_against_the_cpu,
            checks.convolutions_against_the_cpu,
            checks.accuracy,
            checks.several_gpus,
            checks.benchmark,
            checks.benchmark_of_convolutions,
        ]:
            say(f"\n## {check.__name__.replace('_', ' ').capitalize()}\n")
            try:
                for line in check():
                    say(line if line.startswith("\n") else f"- {line}")
                verdicts.append("passed")
            except Skipped as why:
                say(f"SKIPPED: {why}")
                verdicts.append("skipped")
            except Failed as why:
                say(f"FAILED:\n\n```\n{why}\n```")
                verdicts.append("failed")
            if verdicts[0] == "failed":
                break
        say("\n" + ", ".join(f"{verdicts.count(v)} {v}" for v in ["passed", "failed", "skipped"]))
    return 1 if "failed" in verdicts else 0


if __name__ == "__main__":
    sys.exit(main())
