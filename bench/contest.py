"""Who trains what in `make bench`, and the ratios that ddp_mnist aims for."""

import sys
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from harness import peer


@dataclass
class Contestant:
    title: str
    command: list[str]
    devices: int = 1  # cores, or GPUs
    needs: tuple[str, ...] = ()  # Python packages
    rival: str = "ours"  # ddp_mnist on the same devices


def contestants(program: str, mpiexec: str, on_gpu: bool) -> dict[str, Contestant]:
    pytorch, jax = [sys.executable, peer("pytorch")], [sys.executable, peer("jax")]
    compiled = [sys.executable, peer("compiled")]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    timm, first = [sys.executable, peer("timm")], [*pytorch, "--channels-first"]
    torch, optax = ("torch",), ("jax", "optax")
    everywhere = {
        "ours": Contestant("ddp_mnist", [program]),
        "jax": Contestant("JAX, lax.scan", jax, 1, optax),
        "pytorch": Contestant("PyTorch, in memory", pytorch, 1, torch),
        "compiled": Contestant("PyTorch, compiled step", compiled, 1, torch),
        "tutorial": Contestant(
            "PyTorch, tutorial", [sys.executable, peer("tutorial")], 1, ("torch", "torchvision")
        ),
        "ranks": Contestant("ddp_mnist, 2 ranks", [mpiexec, "-n", "2", program], 2, (), "ranks"),
        "ddp": Contestant("PyTorch DDP, 2 ranks", [*torchrun, pytorch[1]], 2, torch, "ranks"),
        "timm": Contestant("timm", timm, 1, ("timm",)),
        "timm-bytes": Contestant("timm, fast_collate", [*timm, "--bytes"], 1, ("timm",)),
    }
    if on_gpu:
        graph = [*pytorch, "--graph"]
        peers = {
            "graph": ("CUDA graph", graph),
            "compiled-graph": ("compiled step in a CUDA graph", [*compiled, "--graph"]),
            "inductor": ("compiled model", [*pytorch, "--compile"]),
            "inductor-graph": ("compiled model in a CUDA graph", [*graph, "--compile"]),
            "autotuned-graph": (
                "autotuned model in a CUDA graph",
                [*graph, "--compile", "--autotune"],
            ),
        }
        return everywhere | {
            key: Contestant(f"PyTorch, {title}", command, 1, torch)
            for key, (title, command) in peers.items()
        }
    return everywhere | {
        "crowd": Contestant("ddp_mnist, 4 ranks", [mpiexec, "-n", "4", program], 2, (), "ranks"),
        "threads": Contestant("ddp_mnist, 2 threads", [program], 2, (), "threads"),
        "jax-threads": Contestant("JAX, 2 threads", jax, 2, optax, "threads"),
        "pytorch-threads": Contestant("PyTorch, 2 threads", pytorch, 2, torch, "threads"),
        "inductor-threads": Contestant(
            "PyTorch, compiled model, 2 threads", [*pytorch, "--compile"], 2, torch, "threads"
        ),
        "pytorch-first": Contestant(
            "PyTorch, channels first, 2 threads", first, 2, torch, "threads"
        ),
        "inductor-first": Contestant(
            "PyTorch, compiled model, channels first, 2 threads",
            [*first, "--compile"],
            2,
            torch,
            "threads",
        ),
    }


@dataclass
class Workload:
    model: str
    more_flags: str = ""
    hidden: tuple[int, ...] = ()
    epochs: int = 3
    entrants: str = "ours jax pytorch compiled graph compiled-graph"
    files: str = ""  # what is made up in MNIST's place: cifar10, imagenet, photos or text
    images: int = 0  # and how many
    cpu_only: bool = False

    def flags(self) -> list[str]:
        hidden = f"--hidden {','.join(map(str, self.hidden))}" if self.hidden else ""
        return f"--model {self.model} {hidden} {self.more_flags} --epochs {self.epochs}".split()

    def command(self, contestant: Contestant, files: Path) -> list[str]:
        words = [*contestant.command, *self.flags(), "--data_dir", str(files)]
        if self.files != "text":
            return words
        words = [peer("bert") if word == peer("pytorch") else word for word in words]
        return [*words, "--vocab-file", str(files / "vocab.txt")]

    def flops(self, pixels: int) -> int:
        """Of a sample's dense products: y and dW of each layer, and dx of all but the first."""
        sizes = [fan_in * fan_out for fan_in, fan_out in pairwise([pixels, *self.hidden, 10])]
        return 2 * (3 * sum(sizes) - sizes[0]) if self.model != "cnn" and not self.files else 0


MLP = (256, 128)
INDUCTOR = "inductor inductor-graph autotuned-graph"
ALL = f"{Workload.entrants} {INDUCTOR} tutorial ranks ddp crowd"
THREADS = "threads jax-threads pytorch-threads"
DENSE = {
    "linear": Workload("linear", epochs=10, entrants=ALL),
    "mlp": Workload("mlp", "", MLP, epochs=4, entrants=f"{ALL} {THREADS}"),
    "mlp-adamw": Workload("mlp", "--optimizer adamw --weight-decay 0.01", MLP),
    "linear-batch-16": Workload("linear", "--batch_size 16"),
    "linear-batch-1024": Workload("linear", "--batch_size 1024"),
    "mlp-batch-16": Workload("mlp", "--batch_size 16", MLP),
    "mlp-batch-1024": Workload("mlp", "--batch_size 1024", MLP),
    "mlp-100": Workload("mlp", "", (100,)),
    "mlp-600-300-50": Workload("mlp", "", (600, 300, 50)),
}
PYTORCH_THREADS = "pytorch-threads inductor-threads"
RESNET = "--dataset cifar10 --optimizer adam --lr 1e-4 --batch_size 1024"
CHANNELS_FIRST = "pytorch-first inductor-first"
TIMM = "timm timm-bytes"
DEITS = ("deit_tiny", "deit_small")
TOKENS, VOCABULARY = 128, 30522


def bert_flags(layers: int, width: int) -> str:
    sizes = f"--num-layers {layers} --hidden-size {width} --num-attention-heads {width // 64}"
    return f"{sizes} --seq-length {TOKENS} --split 1 --short-seq-prob 0"


def larger(on_gpu: bool, rehearsal: bool = False) -> dict[str, Workload]:
    entrants = f"ours pytorch graph {INDUCTOR}" if on_gpu else f"threads {PYTORCH_THREADS}"

    def deit(name: str) -> Workload:
        flags = f"--optimizer adamw --weight-decay 0.05 --batch_size {128 if on_gpu else 32}"
        if rehearsal:  # the real ones take the emulator too long
            flags += " --num-layers 1 --hidden-size 16 --num-attention-heads 2 --dataset cifar10"
        return Workload(
            "vit" if rehearsal else f"{name}_patch16_224",
            flags,
            epochs=4,
            entrants=entrants,
            files="cifar10" if rehearsal else "imagenet",
            images=4096 if on_gpu else 32,
        )

    def bert(layers: int, width: int) -> Workload:
        batch, steps = (64, 32) if on_gpu else (32, 2)
        if rehearsal:
            layers, width, batch, steps = 1, 64, 1, 2
        flags = f"{bert_flags(layers, width)} --batch_size {batch} --eval-interval {steps}"
        return Workload("bert", flags, entrants=entrants, files="text", images=batch * steps)

    return {
        "cnn": Workload("cnn", "--optimizer adamw", entrants=entrants),
        "resnet18": Workload(
            "resnet18", RESNET, entrants=entrants, files="cifar10", images=51200 if on_gpu else 5120
        ),
        "resnet50": Workload(
            "resnet50",
            f"--batch_size {64 if on_gpu else 16}",
            epochs=4,
            entrants=entrants if on_gpu else f"{entrants} {CHANNELS_FIRST}",
            files="imagenet",
            images=2048 if on_gpu else 16,
        ),
        **{name: deit(name) for name in DEITS},
        "bert": bert(4, 256),
        "bert_base": bert(12, 768),
        # Ours also normalises the images and trains on them, which timm is spared.
        "loader": Workload(
            "linear",
            "--augment rrc,flip --image-size 224",
            entrants=f"ours {TIMM}",
            files="photos",
            images=1000,
            cpu_only=True,
        ),
    }


@dataclass
class Target:
    workload: str
    faster: str
    slower: str  # the fastest of these counts
    least: float
    whole_command: bool = False
    most_memory: float | None = None  # as a part of that fastest one's
    precision: str | None = None  # if it holds for one alone


PYTORCH = "pytorch compiled"
LOADER_TARGET = Target("loader", "ours", TIMM, 1.5)
CPU_TARGETS = [
    Target("linear", "ours", "jax", 2.8),
    Target("linear", "ours", "pytorch", 10),
    Target("linear", "ours", "tutorial", 100, whole_command=True),
    Target("linear", "ranks", "ddp", 20),
    Target("mlp", "ours", "jax", 1.45),
    Target("mlp", "ours", "pytorch", 2),
    Target("mlp", "ranks", "ddp", 6),
    Target("mlp", "threads", "ours", 1.6),
    Target("mlp", "ranks", "ours", 1.75),
    Target("mlp-adamw", "ours", PYTORCH, 2.5),
    *(Target(name, "ours", f"jax {PYTORCH}", 1) for name in list(DENSE)[2:]),
    Target("cnn", "threads", PYTORCH_THREADS, 3),
    Target("resnet18", "threads", PYTORCH_THREADS, 2.2),
    Target("resnet50", "threads", f"{PYTORCH_THREADS} {CHANNELS_FIRST}", 1.25, most_memory=1),
    Target("deit_tiny", "threads", PYTORCH_THREADS, 1.3, most_memory=0.7),
    Target("bert", "threads", PYTORCH_THREADS, 1.3),
    LOADER_TARGET,
]
GPU_TARGETS = [
    *(Target(name, "ours", "pytorch", 10) for name in ("linear", "mlp")),
    *(Target(name, "ours", f"graph compiled-graph {INDUCTOR}", 1.5) for name in ("linear", "mlp")),
    *(Target(name, "ours", f"pytorch graph {INDUCTOR}", 1.3) for name in ("cnn", "resnet18")),
    Target("resnet50", "ours", f"pytorch graph {INDUCTOR}", 1.1),
    *(Target(name, "ours", INDUCTOR, 1, precision="bf16") for name in (*DEITS, "bert_base")),
    LOADER_TARGET,
]
