"""The speed checks: ddp_mnist beside its peers, on the workloads and targets of bench/contest.py.

PyTorch takes a minute or more to compile each, so all compile side by side and then wait. After
that, only one program works at a time.
"""

import re
import sys
import time
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from host import Failed, Host, Lines, Process, Skipped, judged, write_bands
from kernels import by_kernel

# isort: split
from contest import (
    CIFAR_RECIPE,
    DENSE,
    GPU_GIGABYTES,
    GPU_TARGETS,
    LEAST_TRAINING,
    MOST_START_UP,
    Contestant,
    H100Limit,
    Workload,
    contestants,
    larger,
    ratio_targets,
)
from harness import Result, read_metrics, table_lines, time_split, version_of, write_noise

EAGER, BEST = "pytorch", "inductor-graph"


def entries(host: Host) -> dict[str, Contestant]:
    return contestants(str(host.program), "", on_gpu=True, rehearsal=host.rehearsal)


def readable(seconds: float) -> str:
    if seconds < 999.5e-6:
        return f"{seconds * 1e6:.3g} µs"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.1 else f"{seconds:.3g} s"


def judged_on_h100(host: Host, holds: bool, line: str) -> str:
    if host.gpu_names and all("H100" in name for name in host.gpu_names):
        return judged(holds, line)
    return f"SKIPPED: Only an H100 is held to this: {line}"


def split_text(split: dict[str, float]) -> str:
    return ", ".join(f"{activity} {seconds:.2f} s" for activity, seconds in split.items())


def cifar_run(host: Host) -> Lines:
    """The manual's recipe, on noise of that data set's size."""
    data = host.scratch / "cifar-noise"
    write_noise(data, "cifar10", *((5, 2) if host.rehearsal else (50_000, 10_000)))
    flags = f"{CIFAR_RECIPE} --device cuda{' --model cnn --epochs 2 --lr 0.01' * host.rehearsal}"
    start = time.perf_counter()
    console = host.run(
        host.program, *flags.split(), "--data_dir", data, "--output-dir", host.new_folder()
    )
    seconds = time.perf_counter() - start
    split = time_split(console)
    yield f"{readable(seconds)} from command to exit: {split_text(split)}"
    share = split["training"] / seconds
    line = f"training is {share:.0%} of that (at least {LEAST_TRAINING:.0%})"
    yield judged_on_h100(host, share >= LEAST_TRAINING, line)


def pytorch(host: Host) -> Lines:
    if host.rehearsal:
        import torchvision  # noqa: F401, for the peers that are forked from here
    else:
        probe = "import torch; print('sees a GPU:', torch.cuda.is_available())"
        if "sees a GPU: True" not in host.run(sys.executable, "-c", probe):
            raise Skipped(
                f"PyTorch in {sys.executable} sees no GPU. Let PYTHON name one that does."
            )
    yield f"PyTorch {version_of('torch')}"
    if not version_of("timm"):
        yield "timm is not installed, so PyTorch's DeiT is the twin in bench/torch_vit.py."


@cache
def has_jax(host: Host) -> bool:
    if host.rehearsal:
        return bool(version_of("jax") and version_of("optax"))
    probe = "import jax, optax; jax.devices('cuda')"
    with host.started([sys.executable, "-c", probe]) as process:
        return process.wait() == 0


def files_of(host: Host, workload: Workload) -> Path:
    """Workloads share what is made up, since it is large."""
    if not workload.files and not host.rehearsal:
        return host.data
    folder = host.scratch / f"made-up-{workload.files}-{workload.images}-{workload.tokens}"
    if not folder.exists():
        if workload.files:
            workload.make_up(folder, host.rehearsal)
        else:
            write_bands(folder, side=12, count=70)
    return folder


@dataclass
class WaitingPeer:
    process: Process
    command: str
    log: Path
    output: Path
    start: float

    @property
    def file(self) -> Path:
        """It is there while the peer waits."""
        return self.output / "waiting"


@dataclass
class Contest:
    """The check of one workload."""

    name: str
    precision: str
    waiting: WaitingPeer | None = None
    results: dict[str, Result] = field(default_factory=lambda: defaultdict(Result))
    steps: float = 0  # of an epoch

    def workload(self, host: Host) -> Workload:
        return (DENSE | larger(on_gpu=True, rehearsal=host.rehearsal))[self.name]

    def command(self, host: Host, key: str, output: Path) -> list[object]:
        workload = self.workload(host)
        device = "cpu" if host.rehearsal and key != "ours" else "cuda"
        flags = ["--device", device, "--precision", self.precision, "--output-dir", output]
        if host.rehearsal and self.name in DENSE:
            flags += ["--epochs", 2, *["--hidden", "24,12"] * bool(workload.hidden)]
        return [*workload.command(entries(host)[key], files_of(host, workload)), *flags]

    def start_compiling(self, host: Host) -> WaitingPeer:
        output = host.new_folder()
        command = [*self.command(host, BEST, output), "--wait", output / "waiting"]
        start = time.time()
        process = host.at_end.enter_context(host.started(command))
        self.waiting = WaitingPeer(process, host.command, host.log, output, start)
        return self.waiting

    def take_turn(self, host: Host, key: str) -> None:
        with TemporaryDirectory(dir=host.scratch) as folder:  # checkpoints take gigabytes
            command = self.command(host, key, Path(folder))
            start = time.perf_counter()
            console = host.run(*command)
            seconds = time.perf_counter() - start
            epochs = read_metrics(Path(folder))
        self.results[key].add(epochs, seconds, console)
        if key == "ours":
            self.steps = epochs[-1]["step"] / len(epochs)

    def release(self, host: Host, peer: WaitingPeer) -> None:
        host.command, host.log = peer.command, peer.log
        compiling = peer.file.stat().st_mtime - peer.start
        start = time.perf_counter()
        peer.file.unlink()
        if status := peer.process.wait():
            raise Failed(f"A command ended with status {status}.")
        self.results[BEST].add(read_metrics(peer.output), compiling + time.perf_counter() - start)

    def step(self, key: str) -> float:
        return self.results[key].epoch / self.steps

    def described(self, host: Host, key: str) -> str:
        seconds = readable(self.step(key)), readable(self.results[key].command)
        line = "{}: {} a step, and {} from command to exit".format(
            entries(host)[key].title, *seconds
        )
        split = self.results[key].split
        return f"{line} ({split_text(split)})" if split else line

    def verdicts(self, host: Host) -> Lines:
        for target in ratio_targets(on_gpu=True, precision=self.precision):
            if target.workload == self.name and (measured := target.measure(self.results)):
                rival, ratio = entries(host)[measured[0]].title, measured[1]
                if host.rehearsal:
                    yield f"SKIPPED: Emulation cannot be held against {rival}."
                else:
                    line = f"{ratio:.2f} times the speed of {rival} (at least {target.least})"
                    yield judged(ratio >= target.least, line)
        for limit in GPU_TARGETS:
            if isinstance(limit, H100Limit) and limit.workload == self.name:
                seconds = self.results["ours"].command if limit.whole_command else self.step("ours")
                what = "from command to exit" if limit.whole_command else "a step"
                line = f"{readable(seconds)} {what} (at most {readable(limit.seconds)})"
                yield judged_on_h100(host, seconds <= limit.seconds, line)
        if self.name.startswith("bert_large"):
            start_up = self.results["ours"].split["start-up"]
            line = f"{readable(start_up)} before the first step (at most {MOST_START_UP} s)"
            yield judged_on_h100(host, start_up <= MOST_START_UP, line)

    def memory(self, host: Host) -> str:
        listing = host.run(*self.command(host, "ours", host.new_folder()), "--print-ops")
        gigabytes = int(re.findall(r"memory: (\d+) bytes", listing)[-1]) / 1e9
        most = 1.1 * GPU_GIGABYTES[self.name]
        return judged(
            gigabytes <= most, f"its tensors take {gigabytes:.2f} GB (at most {most:.2f})"
        )

    def __call__(self, host: Host) -> Lines:
        workload = self.workload(host)
        is_dense = self.name in DENSE
        if workload.teacher:
            host.run(*workload.teacher_command(str(host.program), files_of(host, workload)))
        # So short a command varies from run to run.
        for _ in range(5 if is_dense and not host.rehearsal else 1):
            self.take_turn(host, "ours")
        yield self.described(host, "ours")

        if self.waiting and self.waiting.file.exists():
            self.release(host, self.waiting)
        else:
            self.take_turn(host, BEST)
        yield self.described(host, BEST)
        self.take_turn(host, EAGER)
        yield self.described(host, EAGER)
        if is_dense and has_jax(host):
            self.take_turn(host, "jax")
            yield self.described(host, "jax")
        elif is_dense:
            yield f"SKIPPED: {sys.executable} lacks optax, or a JAX that sees a GPU."
        yield from self.verdicts(host)
        if self.name in GPU_GIGABYTES:
            yield self.memory(host)
        output = host.new_folder()
        yield by_kernel(host, self.command(host, "ours", output), output, in_bursts=is_dense)

    def row(self, host: Host) -> list[str]:
        """Of the table in docs/performance.md."""
        steps = {key: readable(self.step(key)) for key in self.results}
        return [
            f"`{self.name}`, batch {self.workload(host).batch}, {self.precision}"
            + ", half padding, on which PyTorch computes" * self.name.endswith("_short"),
            steps["ours"],
            steps.get(EAGER, ""),
            steps[BEST] + (f" (JAX {steps['jax']})" if "jax" in steps else ""),
            f"{self.step(BEST) / self.step('ours'):.2f}",
            *(readable(self.results[key].command) for key in ("ours", BEST)),
        ]


def compile_peers(host: Host) -> Lines:
    peers = [contest.start_compiling(host) for contest in host.contests]
    while any(peer.process.poll() is None and not peer.file.exists() for peer in peers):
        time.sleep(0.1)
    for contest, peer in zip(host.contests, peers, strict=True):
        title = f"{contest.name} in {contest.precision}"
        if peer.file.exists():
            yield f"{title}: ready after {peer.file.stat().st_mtime - peer.start:.0f} s"
        else:  # most likely the GPU's memory did not hold them all
            last = peer.log.read_text(errors="replace").strip().rpartition("\n")[2]
            yield f"{title}: it will compile alone, since beside the others it ended with: {last}"


def table_for_the_docs(host: Host) -> str:
    """Empty if no contest got far enough."""
    rows = [contest.row(host) for contest in host.contests if BEST in contest.results]
    if not rows:
        return ""
    if host.rehearsal:
        best = "PyTorch on the CPU"
        caption = "The sizes are tiny, and no figure is a GPU's: ddp_mnist ran in emulation."
    else:
        best = "PyTorch's best"
        packages = filter(version_of, ["torch", "timm", "jax"])
        facts = [*host.gpu_names[:1], *(f"{name} {version_of(name)}" for name in packages)]
        caption = f"{'; '.join(facts)}. {best} is compiled, with the whole step in a CUDA graph."
        caption += " Its command includes compiling beside the other peers."
    heads = ["workload", "ddp_mnist, a step", "PyTorch, eager", best, "ratio"]
    heads += ["ddp_mnist, command to exit", f"{best}, command to exit"]
    return f"{caption}\n\n" + "\n".join(table_lines(heads, rows))
