"""Where the time of our step goes, by kernel. bench/kernel_trace.cpp gets that from CUPTI."""

import re
import shutil
import sys
import time
from collections import Counter
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from host import ROOT, Failed, Host, Skipped, Words

FIRST_OF_A_STEP = "Advance"


class Launch(NamedTuple):
    start: int  # in nanoseconds
    duration: int
    name: str


@cache
def tracer(host: Host) -> Path:
    """CUPTI comes with the toolkit, or else with PyTorch from PyPI."""
    toolkit = Path(host.cached("DDP_NVCC")).resolve().parents[1]
    homes = [toolkit, toolkit / "extras/CUPTI", *toolkit.glob("targets/*")]
    homes += [home for path in sys.path for home in Path(path).glob("nvidia/*/")]
    for home in homes:
        library = next(home.glob("lib*/libcupti.so*"), None)
        if library and (home / "include/cupti.h").exists():
            file = host.scratch / "kernel_trace.so"
            flags = ["-std=c++20", "-O2", "-shared", "-fPIC", "-pthread", "-o", file]
            flags += [f"-I{each}/include" for each in [home, toolkit, *toolkit.glob("targets/*")]]
            flags += [ROOT / "bench/kernel_trace.cpp", library, f"-Wl,-rpath,{library.parent}"]
            host.run(host.cached("CMAKE_CXX_COMPILER"), *flags)
            return file
    raise Skipped("The time by kernel needs CUPTI, which neither the toolkit nor PyTorch has.")


def read_trace(text: str) -> list[Launch]:
    """The last line may have been cut short."""
    launches = []
    for line in text.split("\n")[:-1]:
        start, duration, name = line.split("\t")
        name = re.sub(r"ddp::(cuda::)?|void |\(anonymous namespace\)::", "", name)
        launches.append(Launch(int(start), int(duration), name.split("(")[0][:105] or name))
    return sorted(launches)


def summed(launches: list[Launch]) -> str:
    counts, nanoseconds = Counter(launch.name for launch in launches), Counter()
    for launch in launches:
        nanoseconds[launch.name] += launch.duration
    total = nanoseconds.total()
    lines = [f"{len(launches)} launches, with {total / 1e3:.1f} µs inside them:", "", "```"]
    for name, took in nanoseconds.most_common():
        lines.append(f"{took / 1e3:11.1f} µs {took / total:4.0%} {counts[name]:6} {name}")
    return "\n".join([*lines, "```", ""])


def kernel_table(launches: list[Launch], in_bursts: bool) -> str:
    """Of the step whose length is the median, unless one launch takes many steps."""
    if in_bursts and launches:
        return f"The first epochs, tests included, have {summed(launches)}"
    firsts = [i for i, launch in enumerate(launches) if FIRST_OF_A_STEP in launch.name]
    steps = sorted((launches[b].start - launches[a].start, a, b) for a, b in pairwise(firsts))
    if not steps:
        raise Skipped(f"CUPTI traced {len(launches)} launches, and no whole step among them.")
    length, first, after = steps[len(steps) // 2]
    return f"A traced step of {length / 1e3:.1f} µs has {summed(launches[first:after])}"


def by_kernel(host: Host, command: Words, output: Path, in_bursts: bool) -> str:
    """Traces the command's first two epochs."""
    library = tracer(host)
    if host.rehearsal:
        raise Skipped("The tracer is built, but CUPTI cannot see the emulator's kernels.")
    trace, metrics = host.new_folder() / "trace.tsv", output / "metrics.jsonl"
    trace.touch()
    injection = ["env", f"CUDA_INJECTION64_PATH={library}", f"KERNEL_TRACE={trace}"]
    endless = ["--max-steps", 10**6] if "--max-steps" in command else ["--epochs", 999]
    with host.started([*injection, *command, *endless]) as process:
        while not metrics.exists() or metrics.read_text().count("\n") < 2:
            if process.poll() is not None:
                raise Failed(f"The traced run ended with status {process.poll()}.")
            time.sleep(0.05)
        time.sleep(1)  # in which the tracer writes several times
        process.kill()  # after SIGTERM it would save
        process.wait()
    shutil.rmtree(output)
    return kernel_table(read_trace(trace.read_text()), in_bursts)
