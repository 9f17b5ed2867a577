"""Runs a trainer, ours or a peer's, and reads what it measured."""

import argparse
import itertools
import json
import math
import os
import random
import re
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any


@dataclass
class Result:
    """Of one command's turns."""

    epoch_seconds: list[float] = field(default_factory=list)
    command_seconds: list[float] = field(default_factory=list)
    other_seconds: list[float] = field(default_factory=list)  # of the command, without training
    split: dict[str, float] = field(default_factory=dict)  # of the last command, by activity
    accuracy: float = 0
    megabytes: float = 0  # the largest process's peak

    @property
    def epoch(self) -> float:
        return statistics.median(self.epoch_seconds)

    @property
    def command(self) -> float:
        return statistics.median(self.command_seconds)

    @property
    def quartiles(self) -> tuple[float, float]:
        if len(self.epoch_seconds) == 1:
            return self.epoch, self.epoch
        low, _, high = statistics.quantiles(self.epoch_seconds, method="inclusive")
        return low, high

    def take_turn(self, command: Sequence[str], scratch: Path) -> None:
        with tempfile.TemporaryDirectory(dir=scratch) as output, tempfile.TemporaryFile() as log:
            start = time.perf_counter()
            process = subprocess.Popen([*command, "--output-dir", output], stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
            process.returncode = status
            log.seek(0)
            console = log.read().decode(errors="replace")
            if status != 0:
                sys.exit(f"This failed: {' '.join(command)}\n{console}")
            self.add(read_metrics(Path(output)), seconds, console)
        self.megabytes = max(self.megabytes, usage.ru_maxrss * 1024 / 1e6)

    def add(self, epochs: list[dict[str, Any]], command_seconds: float, console: str = "") -> None:
        """Leaves out the first epoch, which warms up and compiles."""
        self.command_seconds.append(command_seconds)
        self.other_seconds.append(command_seconds - sum(each["train_seconds"] for each in epochs))
        self.split = time_split(console)
        self.epoch_seconds += [epoch["train_seconds"] for epoch in epochs[1:]]
        self.accuracy = epochs[-1]["test_accuracy"] or 0


def time_split(console: str) -> dict[str, float]:
    """From ddp_mnist's last line. A peer has none."""
    line = "".join(re.findall(r"^time: \S+ seconds: (.*)$", console, re.MULTILINE))
    return {name: float(seconds) for name, seconds in re.findall(r"(\w[^,]*) ([\d.]+)", line)}


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def output_of(*command: str) -> str:
    """Both streams; or the benchmark ends with them."""
    try:
        return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    except subprocess.CalledProcessError as error:
        sys.exit(f"This failed: {' '.join(command)}\n{error.output}")
    except OSError as error:
        sys.exit(f"Cannot run {command[0]}: {error.strerror}. Build it with make, or correct it.")


def peer(name: str) -> str:
    return str(Path(__file__).with_name(f"{name}_peer.py").absolute())


def count_gpus(program: str) -> int:
    found = re.search(r"^GPUs: (\d+)", output_of(program, "--version"), re.MULTILINE)
    return int(found[1]) if found else 0


def require_gpu_for(precision: str, device: str) -> None:
    if precision != "fp32" and device != "cuda":
        sys.exit(f"--precision {precision} needs a GPU. Leave it out to measure the CPU.")


def version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def describe_machine(program: str, device: str, packages: Iterable[str]) -> dict[str, str]:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    facts = {"processor": names[0] if names else os.uname().machine}
    if device == "cuda":
        gpus = output_of("nvidia-smi", "--query-gpu=name", "--format=csv,noheader")
        facts["GPU"] = gpus.splitlines()[0]
    own = output_of(program, "--version")
    facts["kernels"] = re.findall(r"backends: cpu \((.*?)\)", own)[0]
    facts["ddp_mnist"] = own.split()[1]
    return facts | {name: version for name in packages if (version := version_of(name))}


def caption_of(machine: dict[str, str]) -> str:
    return "; ".join(f"{name} {fact}" for name, fact in machine.items())


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        sys.exit(f"Cannot write into {folder}: {error.strerror}. Choose another --output-dir.")


def write_noise(folder: Path, dataset: str, count: int, cifar_tests: int = 10) -> None:
    """Random images of mnist's, cifar10's or imagenet's shape. The test set is small, untimed."""
    folder.mkdir()
    chance = random.Random(0)
    if dataset == "cifar10":
        sizes = {f"data_batch_{n + 1}": len(range(n, count, 5)) for n in range(5)}
        for name, size in (sizes | {"test_batch": cifar_tests}).items():
            with (folder / f"{name}.bin").open("wb") as file:
                file.writelines(bytes([i % 10]) + chance.randbytes(3072) for i in range(size))
        return
    shape = (3, 224, 224) if dataset == "imagenet" else (28, 28)
    for split, size in {"train": count, "t10k": min(count, 2)}.items():
        labels = struct.pack(">II", 0x801, size) + bytes(i % 10 for i in range(size))
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(labels)
        with (folder / f"{split}-images-idx3-ubyte").open("wb") as file:
            file.write(struct.pack(f">II{len(shape)}I", 0x801 + len(shape), size, *shape))
            file.writelines(chance.randbytes(math.prod(shape)) for _ in range(size))


def write_corpus(
    folder: Path, count: int, tokens: int, vocabulary: int, half_padding: bool = False
) -> None:
    """Random words in Megatron's files. Each document is two sentences that make one sample.

    They fill it, or with `half_padding` a quarter to three quarters of it.
    """
    folder.mkdir()
    chance = random.Random(0)
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words = range(len(special), vocabulary)
    (folder / "vocab.txt").write_text("\n".join([*special, *(f"w{i}" for i in words)]))
    halves = [
        chance.randint(tokens // 8, 3 * tokens // 8 - 3) if half_padding else tokens // 2
        for _ in range(count)
    ]
    lengths = [half for half in halves for _ in range(2)]
    with (folder / "corpus.bin").open("wb") as file:
        for length in lengths:
            file.write(struct.pack(f"<{length}H", *chance.choices(words, k=length)))
    sentences = 2 * count
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, sentences, count + 1)
    starts = [
        *itertools.accumulate((2 * each for each in lengths[:-1]), initial=0),
        *range(0, sentences + 1, 2),
    ]
    arrays = struct.pack(f"<{sentences}i{len(starts)}q", *lengths, *starts)
    (folder / "corpus.idx").write_bytes(header + arrays)


def write_tokens(folder: Path, count: int, config: dict[str, int]) -> None:
    """Random ids for GPT-2, with the config.json of a model that has no weights yet."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    ids = random.Random(0).choices(range(config["vocab_size"]), k=count)
    (folder / "tokens.bin").write_bytes(struct.pack(f"<{count}H", *ids))


def table_lines(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """In Markdown."""
    for cells in itertools.chain([heads, ["---"] * len(heads)], rows):
        yield f"| {' | '.join(map(str, cells))} |"


def print_table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for line in table_lines(heads, rows):
        print(line, flush=True)


def at_least(least: int) -> Callable[[str], int]:
    """A type for argparse."""

    def number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"give {least} or more")
        return int(text)

    return number
