"""Who trains what in `make bench` and `make gpu-check`, and the speeds that ddp_mnist aims for."""

import re
import sys
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from harness import Result, output_of, peer, write_corpus, write_noise, write_tokens


@dataclass
class Contestant:
    title: str
    command: list[str]
    devices: int = 1  # cores, or GPUs
    needs: tuple[str, ...] = ()  # Python packages
    rival: str = "ours"  # ddp_mnist on the same devices


def contestants(
    program: str, mpiexec: str, on_gpu: bool, rehearsal: bool = False
) -> dict[str, Contestant]:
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
        for key, (title, command) in peers.items():
            honest = f"on the CPU in place of {key}" if rehearsal else title  # no graph runs there
            everywhere[key] = Contestant(f"PyTorch, {honest}", command, 1, torch)
        return everywhere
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
    files: str = ""  # what is made up in MNIST's place: cifar10, imagenet, photos, tokens,
    # text or short-text
    images: int = 0  # and how many
    cpu_only: bool = False
    peer: str = "pytorch"  # the script that trains it in PyTorch
    tokens: int = 0  # of a sample of text
    teacher: str = ""  # the flags of a model to distil from

    def flags(self) -> list[str]:
        hidden = f"--hidden {','.join(map(str, self.hidden))}" if self.hidden else ""
        return f"--model {self.model} {hidden} {self.more_flags} --epochs {self.epochs}".split()

    @property
    def batch(self) -> int:
        found = re.search(r"--batch_size (\d+)", self.more_flags)
        return int(found[1]) if found else 64

    def make_up(self, folder: Path, rehearsal: bool, images: int | None = None) -> None:
        count = images or (8 if rehearsal else self.images)
        if self.files.endswith("text"):
            vocabulary = 100 if rehearsal else VOCABULARY
            write_corpus(folder, self.images, self.tokens, vocabulary, self.files == "short-text")
        elif self.files == "tokens":
            write_tokens(folder, self.images * self.tokens + 1, TINY_GPT2 if rehearsal else GPT2)
        elif self.files == "photos":
            # In a process of its own, or its memory would count as the contestants'.
            script = Path(__file__).with_name("make_photos.py")
            output_of(sys.executable, str(script), str(folder), str(count))
        else:
            write_noise(folder, self.files, count)

    def teacher_command(self, program: str, files: Path) -> list[str]:
        """It writes the teacher that `command` names."""
        flags = f"{self.teacher} --max-steps 1 --batch_size 2 --device cpu".split()
        return [program, *flags, "--data_dir", str(files), "--output-dir", f"{files}-teacher"]

    def gpt2_command(self, ddp_mnist: str, files: Path) -> list[str]:
        """The example lies beside that program."""
        folder, _, name = ddp_mnist.rpartition("ddp_mnist")
        flags = f"{self.more_flags} --max-steps {self.epochs * self.images // self.batch}".split()
        inputs = ["--tokens", str(files / "tokens.bin"), "--config", str(files / "config.json")]
        return [f"{folder}ddp_gpt2{name}", *flags, *inputs]

    def command(self, contestant: Contestant, files: Path) -> list[str]:
        words = [*contestant.command, *self.flags(), "--data_dir", str(files)]
        if self.files == "tokens" and not contestant.needs:
            return self.gpt2_command(contestant.command[0], files)
        if self.files.endswith("text"):
            words += ["--vocab-file", str(files / "vocab.txt")]
        if self.teacher:
            words += ["--teacher-model-file", f"{files}-teacher/model.safetensors"]
        return [peer(self.peer) if word == peer("pytorch") else word for word in words]

    def flops(self, pixels: int) -> int:
        """Of a sample's dense products: y and dW of each layer, and dx of all but the first."""
        products = [fan_in * fan_out for fan_in, fan_out in pairwise([pixels, *self.hidden, 10])]
        return (
            2 * (3 * sum(products) - products[0]) if self.model != "cnn" and not self.files else 0
        )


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
OF_TEXT = ("bert", "bert_short", "gpt2")  # which `make bench` runs unasked
VITS = ("deit_tiny", "deit_small", "vit_base")
TOKENS, VOCABULARY = 128, 30522
GPT2 = {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12}
TINY_GPT2 = {"vocab_size": 100, "n_positions": 16, "n_embd": 32, "n_layer": 1, "n_head": 1}


def sizes(layers: int, width: int) -> str:
    return (
        f"--num-layers {layers} --hidden-size {width} --num-attention-heads {max(2, width // 64)}"
    )


def bert_flags(layers: int, width: int, tokens: int = TOKENS) -> str:
    return f"{sizes(layers, width)} --seq-length {tokens} --split 1 --short-seq-prob 0"


def larger(on_gpu: bool, rehearsal: bool = False) -> dict[str, Workload]:
    """A rehearsal gets tiny ones, since the real ones take the emulator too long."""
    entrants = f"ours pytorch graph {INDUCTOR}" if on_gpu else f"threads {PYTORCH_THREADS}"
    shape = "--dataset cifar10" if rehearsal else "--classes 1000" if on_gpu else ""

    def on_imagenet(model: str, flags: str, gpu_batch: int, cpu_batch: int) -> Workload:
        return Workload(
            model,
            f"{flags} {shape} --batch_size {gpu_batch if on_gpu else cpu_batch}",
            epochs=3 if on_gpu else 4,
            entrants=entrants,
            files="cifar10" if rehearsal else "imagenet",
            images=2048 if on_gpu else cpu_batch,
        )

    def vit(name: str) -> Workload:
        model, flags = ("vit", sizes(1, 16)) if rehearsal else (f"{name}_patch16_224", "")
        return on_imagenet(model, f"{flags} --optimizer adamw --weight-decay 0.05", 128, 32)

    def deit_job() -> Workload:
        flags = sizes(1, 16) if rehearsal else sizes(12, 384)
        return replace(
            on_imagenet("vit", f"{flags} --model-type extra-res --optimizer adamw", 64, 8),
            # Inductor's own graphs do not suit blocks that are compiled one by one.
            entrants=entrants.replace(" inductor ", " "),
            peer="student",
            teacher=f"--model vit {flags} {shape}",
        )

    def bert(model: str, layers: int, width: int, tokens: int = TOKENS) -> Workload:
        samples, steps = (64, 32) if on_gpu else (32, 2)
        batch = samples * TOKENS // tokens
        if rehearsal:
            layers, width, tokens, batch, steps = 1, 16, 16, 1, 2
        return Workload(
            model,
            f"{bert_flags(layers, width, tokens)} --batch_size {batch} --eval-interval {steps}",
            entrants=entrants,
            files="text",
            images=batch * steps,
            peer="bert",
            tokens=tokens,
        )

    def gpt2() -> Workload:
        tokens, batch, steps = (
            (16, 1, 2) if rehearsal else (1024, 16, 16) if on_gpu else (256, 4, 1)
        )
        return Workload(
            "gpt2",
            f"--seq-length {tokens} --batch_size {batch}",
            entrants=entrants,
            files="tokens",
            images=batch * steps,
            peer="gpt2",
            tokens=tokens,
        )

    return {
        "cnn": Workload("cnn", "--optimizer adamw", entrants=entrants),
        "resnet18": Workload(
            "resnet18", RESNET, entrants=entrants, files="cifar10", images=51200 if on_gpu else 5120
        ),
        "resnet50": replace(
            on_imagenet("resnet50", "--momentum 0.9" * on_gpu, 128, 16),
            entrants=entrants if on_gpu else f"{entrants} {CHANNELS_FIRST}",
        ),
        **{name: vit(name) for name in VITS},
        "deit_job": deit_job(),
        "bert": bert("bert", 4, 256),
        "bert_base": bert("bert", 12, 768),
        "bert_large": bert("megatron-bert", 24, 1024, tokens=512),
        # Half of these samples is padding, on which the peer computes.
        "bert_short": replace(bert("bert", 4, 256), files="short-text"),
        "bert_large_short": replace(
            bert("megatron-bert", 24, 1024, tokens=512), files="short-text"
        ),
        "gpt2": gpt2(),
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

    def measure(self, ran: dict[str, Result]) -> tuple[str, float] | None:
        """The fastest rival, and the ratio against it. None where its contestants did not run."""
        seconds = {
            key: run.command if self.whole_command else run.epoch for key, run in ran.items()
        }
        rivals = [key for key in self.slower.split() if key in ran]
        if self.faster not in ran or not rivals:
            return None
        rival = min(rivals, key=seconds.__getitem__)
        return rival, seconds[rival] / seconds[self.faster]


@dataclass
class H100Limit:
    """The most that ddp_mnist may take there. `make gpu-check` judges it."""

    workload: str
    seconds: float  # of a step
    whole_command: bool = False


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
    Target("gpt2", "threads", PYTORCH_THREADS, 1.3),
    LOADER_TARGET,
]
GRAPHS = f"graph compiled-graph {INDUCTOR}"
GPU_TARGETS: list[Target | H100Limit] = [
    H100Limit("linear", 5e-6),
    H100Limit("linear", 0.45, whole_command=True),
    H100Limit("mlp", 10e-6),
    Target("linear", "ours", "jax", 3, precision="fp32"),
    Target("mlp", "ours", GRAPHS, 7, precision="fp32"),
    *(Target(name, "ours", "pytorch", 10) for name in ("linear", "mlp")),
    *(Target(name, "ours", GRAPHS, 1.5) for name in ("linear", "mlp")),
    Target("cnn", "ours", f"pytorch graph {INDUCTOR}", 2.3),
    *(
        Target("resnet18", "ours", f"pytorch graph {INDUCTOR}", least, precision=precision)
        for precision, least in {"bf16": 1.35, "tf32": 1.2, "fp32": 1.3}.items()
    ),
    Target("resnet50", "ours", f"pytorch graph {INDUCTOR}", 1.2),
    *(
        Target(name, "ours", INDUCTOR, least, precision="bf16")
        for name, least in {
            "deit_tiny": 1,
            "deit_small": 1.35,
            "vit_base": 1.25,
            "deit_job": 1.9,
            "bert_base": 1.15,
            "bert_large": 1.15,
            "bert_large_short": 1.9,
            "gpt2": 1,
        }.items()
    ),
    LOADER_TARGET,
]
# On an H100: the seconds before the first step of bert_large, which is the BERT job's model, and
# the share of the CIFAR-10 recipe's whole command that is training.
MOST_START_UP, LEAST_TRAINING = 2, 0.8
CIFAR_RECIPE = (
    "--dataset cifar10 --model resnet18 --small-stem --precision bf16 --epochs 24"
    " --augment crop,flip --batch_size 512 --lr 0.4 --momentum 0.9 --nesterov --weight-decay 5e-4"
    " --label-smoothing 0.1 --schedule linear --warmup-epochs 4"
)
# What the tensors of a step in bf16 took before attention was fused. They may take a tenth more.
GPU_GIGABYTES = {
    "deit_small": 5.07,
    "vit_base": 10.72,
    "deit_job": 8.93,
    "bert_base": 5.31,
    "bert_large": 14.32,
}


def ratio_targets(on_gpu: bool, precision: str) -> list[Target]:
    return [
        target
        for target in (GPU_TARGETS if on_gpu else CPU_TARGETS)
        if isinstance(target, Target) and target.precision in (None, precision)
    ]
