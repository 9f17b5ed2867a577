"""Tries the CUDA backend on this host's GPUs, and writes one report. `make gpu-check` runs it."""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from safetensors.numpy import load_file

BUDGET_SECONDS = 470
TOLERANCE = 1e-5  # as against PyTorch, after the same 20 steps

RECIPES = [
    "--model linear --lr 0.05",
    "--model mlp --lr 0.05",
    "--model mlp --optimizer adam --weight-decay 0.1 --bucket-mb 0",
]


class Failed(Exception):
    pass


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
            raise Failed("no time was left for this")
        words = [str(word) for word in command]
        pipe = subprocess.PIPE
        with subprocess.Popen(
            words, stdout=pipe, stderr=pipe, text=True, start_new_session=True
        ) as process:
            try:
                out, err = process.communicate(timeout=limit)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                raise Failed(f"{' '.join(words)}\nwas stopped after {limit:.0f} s") from None
        if process.returncode != 0:
            raise Failed(f"{' '.join(words)}\nstatus {process.returncode}\n{(out + err)[-4000:]}")
        return out

    def train(self, flags, launcher=()):
        """Returns the weights, and the last epoch's metrics."""
        words = ["--data_dir", self.args.data, "--output-dir", self.scratch, "--overwrite"]
        self.run(*launcher, self.args.program, *words, "--timeout", "60", *flags.split())
        last = (self.scratch / "metrics.jsonl").read_text().splitlines()[-1]
        return load_file(self.scratch / "model.safetensors"), json.loads(last)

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
        output = self.run(self.args.operations, "--gtest_brief=1")
        if "SKIPPED" in output:
            raise Failed(output)
        yield output.splitlines()[-1]

    def compute_sanitizer(self):
        if self.args.rehearse:
            raise Skipped("it needs a GPU")
        tool = shutil.which("compute-sanitizer") or shutil.which(
            "/usr/local/cuda/bin/compute-sanitizer"
        )
        if tool is None:
            raise Skipped("compute-sanitizer is not on the PATH")
        name_flag = (
            "--kernel-name" if "--kernel-name " in self.run(tool, "--help") else "--kernel-regex"
        )
        for mode in ["memcheck", "racecheck"]:
            # Only our own kernels: racecheck is slow, and cuBLAS's are not ours to fix.
            only_ours = [name_flag, "kns=ddp"] if mode == "racecheck" else []
            command = [tool, "--tool", mode, "--error-exitcode", "1", *only_ours]
            yield f"{mode}: " + self.run(*command, self.args.operations, limit=70).splitlines()[-1]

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

    def accuracy(self):
        if self.args.rehearse:
            raise Skipped("whole epochs take too long in emulation")
        mlp = "--model mlp --optimizer adamw --precision"
        runs = [("--model linear", 0.89), (f"{mlp} fp32", 0.973)]
        for flags, least in runs + [(f"{mlp} tf32", 0.97), (f"{mlp} bf16", 0.97)]:
            try:
                _, metrics = self.train(f"{flags} --device cuda")
            except Failed as failure:
                if "need compute capability" not in str(failure):
                    raise
                yield f"`{flags}`: NOT RUN, since this GPU lacks it"
                continue
            line = f"`{flags}`: {metrics['test_accuracy']:.4f} (at least {least})"
            if metrics["test_accuracy"] < least:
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

    def benchmark(self):
        if self.args.rehearse:
            raise Skipped("emulation says nothing about speed")
        script = Path(__file__).parents[2] / "bench" / "run.py"
        flags = ["--program", self.args.program, "--data_dir", self.args.data, "--rounds", "2"]
        yield "\n" + self.run(sys.executable, script, "--device", "cuda", *flags, limit=200)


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
            checks.compute_sanitizer,
            checks.training_against_the_cpu,
            checks.accuracy,
            checks.several_gpus,
            checks.benchmark,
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
