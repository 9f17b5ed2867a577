"""The checks of `make gpu-check`, the most telling first. docs/gpu.md says how to run them.

A check yields the lines of its part of the report. It raises Failed or Skipped where it cannot go
on, and yields a line that starts with FAILED or SKIPPED where it can.
"""

import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import speed
from host import (
    ROOT,
    Failed,
    FellBack,
    Host,
    Lines,
    Skipped,
    Weights,
    judged,
    write_bands,
    write_class_folders,
)
from safetensors.numpy import load_file, save_file

TOLERANCE = 1e-5  # as against PyTorch, after the same 20 steps
STOP_SECONDS = 20  # longer than the product waits for NCCL to shut down
LIBRARIES = ["cuBLAS", "cuDNN", "NCCL"]
RECIPES = [
    "--model linear --lr 0.05",
    "--model mlp --lr 0.05",
    "--model mlp --optimizer adam --weight-decay 0.1 --bucket-mb 0",
    # Clipping and dropout keep these on cuBLAS.
    "--model linear --lr 0.05 --clip-grad 1",
    "--model mlp --lr 0.05 --dropout 0.1",
    "--model mlp --optimizer adam --weight-decay 0.1 --bucket-mb 0 --dropout 0.1",
]
DENSE_RECIPES = [
    "--model linear --lr 0.01 --momentum 0.9 --nesterov",
    "--model mlp --lr 0.01 --momentum 0.9 --nesterov --weight-decay 0.01",
    # With the usual eps, Adam would magnify the rounding of gradients that are nearly zero.
    "--model mlp --optimizer adamw --eps 1e-3 --weight-decay 0.1 --decay-all=false"
    " --label-smoothing 0.1 --schedule cosine --warmup-steps 3",
]
VIT = "--model vit --num-layers 2 --hidden-size 16 --num-attention-heads 2 --patch-size 4"
FUSED = "--hidden-size 64"  # with heads of 32, which fused attention takes
# On 21 images. The third step is short, and each of the others accumulates.
FOUR_STEPS = "--max-steps 4 --batch_size 4 --global-batch-size 8"
FOUR_STEPS += " --lr 0.05 --momentum 0.9 --weight-decay 0.01"


def compared(
    label: str,
    weights: Weights,
    expected: Weights,
    tolerance: float = TOLERANCE,
    what: str = "weights",
) -> str:
    if {k: v.shape for k, v in weights.items()} != {k: v.shape for k, v in expected.items()}:
        return judged(False, f"{label}: the tensors have other names or shapes")
    most = np.max([abs(weights[name] - tensor).max() for name, tensor in expected.items()])
    return judged(
        most <= tolerance, f"{label}: {what} differ by {most:.1e} (at most {tolerance:g})"
    )


def short_run(host: Host, recipe: str) -> str:
    """Twenty whole steps take the emulator too long."""
    small = " --max-steps 12 --hidden 24,12 --batch_size 8"
    return recipe + (small if host.rehearsal else " --max-steps 20")


def few_steps(host: Host) -> str:
    """The second is the first that replays a graph, and a ResNet's take the emulator seconds."""
    return f"--batch_size 8 --max-steps {2 if host.rehearsal else 3}"


def ranks_named(host: Host, ranks: int) -> str:
    return "1 rank" if ranks == 1 else f"{ranks} ranks" + " that share a GPU" * (ranks > host.gpus)


def configure(host: Host) -> Lines:
    if host.builds:
        command = [ROOT / "scripts/configure", *["--install"] * host.installs, host.folder]
        host.run(*command, "-DDDP_TESTS=ON")
        # PyTorch from PyPI brings the three libraries, with their headers.
        homes = [str(home) for path in sys.path for home in Path(path).glob("nvidia/*/")]
        # Each is forgotten whole, so that PyTorch's header does not meet the system's library.
        forget = [f"-UDDP_{name.upper()}_*" for name in LIBRARIES if host.lacks(name)]
        if forget and homes:
            host.run(*command, *forget, f"-DCMAKE_PREFIX_PATH={';'.join(homes)}")
    backends = host.cached("DDP_BACKENDS")
    if "cpu, cuda" not in backends:
        raise Failed(f"This needs nvcc on the PATH, and cuBLAS. The build has: {backends}")
    yield f"backends: {backends}"
    for name in LIBRARIES:
        if not host.lacks(name):
            yield f"{name}: {host.cached(f'DDP_{name.upper()}_LIBRARY')}"


def build(host: Host, program: Path) -> Lines:
    if host.builds:
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or len(os.sched_getaffinity(0))
        host.run("cmake", "--build", host.folder, "-j", jobs, "--target", program.name)
    if not program.exists():
        raise Failed(f"{program} has not been built.")
    yield str(program)


def build_gpt2(host: Host) -> Lines:
    return build(host, host.program.with_name(host.program.name.replace("mnist", "gpt2")))


def machine(host: Host) -> Lines:
    version = host.run(host.program, "--version")
    yield from version.splitlines()
    host.gpus = int(re.findall(r"GPUs: (\d+)", version)[0])
    if host.gpus == 0:
        yield "FAILED: There is no GPU. `make gpu-check REHEARSE=1` runs what needs none."
    elif not host.rehearsal and shutil.which("nvidia-smi"):
        query = "--query-gpu=name,compute_cap,memory.total,driver_version"
        lines = host.run("nvidia-smi", query, "--format=csv,noheader").splitlines()
        host.gpu_names = [line.split(",")[0] for line in lines]
        yield from lines


def data(host: Host) -> Lines:
    if host.rehearsal:
        host.data = write_bands(host.new_folder(), side=12, count=330)
        yield "Generated images stand in for MNIST."
    yield from re.findall("data: .*", host.run(host.program, "download", "--data_dir", host.data))


def nccl(host: Host) -> Lines:
    if host.lacks("NCCL"):
        raise Skipped("This build has no NCCL.")
    if host.gpus == 1:
        yield "Two ranks will share the GPU, and talk through sockets. No GPU-to-GPU link is tried."
    else:
        yield "Each rank will have a GPU of its own."


def run_operations(host: Host, *tool: object) -> str:
    output = host.run(*tool, host.operations)
    if "no operation is tested" in output:
        raise Failed("The tests found no GPU.")
    return output


def operations(host: Host) -> Lines:
    for outcome, what in re.findall(r"\[ +(PASSED|SKIPPED) +\] (\d+ test.*)", run_operations(host)):
        yield f"{outcome}: {what}"
    yield from set(re.findall(r"\[ +SKIPPED +\] (\w+[./]\S+)$", host.output(), re.MULTILINE))


def sanitizer(host: Host) -> str:
    folders = os.pathsep.join([*os.get_exec_path(), os.path.dirname(host.cached("DDP_NVCC"))])
    tool = shutil.which("compute-sanitizer", path=folders)
    if host.rehearsal or tool is None:
        raise Skipped("It needs a GPU, and compute-sanitizer on the PATH or beside nvcc.")
    return tool


def sanitize(host: Host, mode: str, *flags: str, tests: str = "*") -> str:
    """Returns the tool's summary."""
    command = [sanitizer(host), "--tool", mode, "--error-exitcode", "1", *flags]
    try:
        return run_operations(host, "env", f"GTEST_FILTER={tests}", *command).splitlines()[-1]
    except Failed:
        if "Device not supported" in host.output():
            raise Skipped("compute-sanitizer does not support this GPU or sandbox.") from None
        raise


def memcheck(host: Host) -> Lines:
    yield sanitize(host, "memcheck")


def racecheck(host: Host) -> Lines:
    """It is slow, and cuBLAS's kernels are not ours to fix, so a filter keeps it to ours.

    With the filter it crashes in some of cuBLAS's bf16 kernels. Such a test runs again without.
    """
    modern = "--kernel-name " in host.run(sanitizer(host), "--help")
    ours = ["--kernel-name" if modern else "--kernel-regex", "kns=ddp"]
    done: list[str] = []
    while True:
        try:
            yield sanitize(host, "racecheck", *ours, tests="*-" + ":".join(done))
            return
        except FellBack:
            raise
        except Failed:
            begun = re.findall(r"\[ RUN +\] (\S+)", host.output())
            ended = re.findall(r"\[ +(?:OK|SKIPPED) +\] (\S+)", host.output())
            crashed = next((test for test in begun if test not in ended), None)
            if crashed is None:
                raise
        before = begun[: begun.index(crashed)]
        if before:  # the crash took their verdict with it
            sanitize(host, "racecheck", *ours, tests=":".join(before))
        yield f"{crashed}, without the filter: {sanitize(host, 'racecheck', tests=crashed)}"
        done += [*before, crashed]


def training(host: Host) -> Lines:
    for recipe in RECIPES:
        flags = short_run(host, recipe)
        cpu, gpu = host.train(f"{flags} --device cpu").weights, host.train(flags).weights
        yield compared(f"`{recipe}`, against the CPU", gpu, cpu)
        if "adam" in recipe:
            yield compared("the same run again", host.train(flags).weights, gpu, 0)
            plain = host.train(f"{flags} --reference").weights
            yield compared("the same with `--reference`", plain, cpu)


def dense_kernel(host: Host) -> Lines:
    """Without dropout and the like, one kernel takes a burst of steps of linear or mlp."""
    for recipe in DENSE_RECIPES:
        flags = short_run(host, recipe)
        ops = host.run(
            host.program, "--device=cuda", f"--data_dir={host.data}", *flags.split(), "--print-ops"
        )
        if "DenseStep" not in ops:
            raise Failed(f"`{recipe}` does not run as DenseStep.")
        cpu = host.train(f"{flags} --device cpu").weights
        single, bursts = (host.train(f"{flags} --log-every {n}").weights for n in (1, 7))
        yield compared(f"`{recipe}`, against the CPU", bursts, cpu)
        yield compared("`--log-every 1`, against `--log-every 7`", single, bursts, 0)


def cublas_loading(host: Host) -> Lines:
    """That takes 0.2 s. The run with dropout shows that it would be seen."""
    if host.rehearsal:
        raise Skipped("The emulator loads none of NVIDIA's libraries.")
    for flags, expected in [
        ("--epochs 1", False),
        ("--model mlp --epochs 1", False),
        ("--model mlp --epochs 1 --dropout 0.1", True),
    ]:
        files = ["--data_dir", host.data, "--output-dir", host.new_folder()]
        output = host.run(
            "env", "LD_DEBUG=files", host.program, "--device=cuda", *files, *flags.split()
        )
        loads = bool(re.search(r"file=\S*libcublas\S* .*generating link map", output))
        yield judged(loads == expected, f"`{flags}` {'loads' if loads else 'does not load'} cuBLAS")


def main_job(host: Host) -> Lines:
    flags = "--epochs 10 --global-batch-size 64" + " --epochs 3 --lr 0.05" * host.rehearsal
    for ranks in sorted({1, host.gpus}):
        last = host.train(flags, ranks=ranks).accuracies[-1]
        yield judged(
            last >= 0.89, f"{ranks_named(host, ranks)}: accuracy {last:.4f} (at least 0.89)"
        )


def steady_resnet(host: Host, small: Path, model: str = "resnet18") -> Path:
    """Weights that keep every ReLU far from zero, where rounding could switch it."""
    flags = f"--model {model} --device cpu --lr 0 --max-steps 1"
    weights = host.train(flags, "--data_dir", small).weights
    for name in [name for name in weights if name.endswith("running_mean")]:
        weights[name.replace("running_mean", "weight")][:] = 0.05
        bias = weights[name.replace("running_mean", "bias")]
        bias[0::2], bias[1::2] = 0.4, -0.4
    file = host.new_folder() / "steady.safetensors"
    save_file(weights, file)
    return file


def convolutions(host: Host) -> Lines:
    small = write_bands(host.new_folder(), side=12, count=24)
    for model in ["cnn", "resnet18"]:
        flags = f"--model {model} {few_steps(host)}"
        more: list[object] = ["--data_dir", small]
        if model == "cnn":
            more += ["--augment", "crop,flip"]
        else:
            more += ["--init", steady_resnet(host, small)]
        cpu = host.train(f"{flags} --device cpu", *more).weights
        graph = host.train(flags, *more).weights
        yield compared(f"{model}, against the CPU", graph, cpu)
        yield compared("the same run again", host.train(flags, *more).weights, graph, 0)


def first_gradients(host: Host, flags: str, files: list[object]) -> tuple[Weights, float]:
    """And the loss. After one step of SGD, the momentum is the gradient."""
    one_step = "--max-steps 1 --momentum 0.9 --weight-decay 0 --clip-grad 0"
    run = host.train(f"{flags} {one_step}", *files)
    gradients = {}
    for name, tensor in load_file(run.folder / "checkpoint-1.safetensors").items():
        own = name.removeprefix("optimizer.momentum_buffer.")
        if own != name and ".qkv." in own:
            for part, third in zip(("query", "key", "value"), np.split(tensor, 3), strict=True):
                gradients[own.replace("qkv", part)] = third
        elif own != name:
            gradients[own] = tensor
    return gradients, run.epochs[-1]["train_loss"]


def gradients_in_bf16(host: Host, model: str, flags: str, files: list[object]) -> Lines:
    """Each tensor by itself, so that a small one cannot hide among the large ones."""
    exact, exact_loss = first_gradients(host, f"{flags} --device cpu", files)
    mixed, mixed_loss = first_gradients(host, f"{flags} --precision bf16", files)
    errors: dict[str, dict[str, float]] = {"q and k": {}, "the others": {}}
    for name, gradient in exact.items():
        # The gradient of k's bias is zero but for rounding, so it is held against that of q's.
        size = np.linalg.norm(exact[name.replace("key.bias", "query.bias")])
        kind = "q and k" if ".query." in name or ".key." in name else "the others"
        errors[kind][name] = float(np.linalg.norm(mixed[name] - gradient) / size)
    for kind, most in {"q and k": 8e-2, "the others": 2e-2}.items():
        worst = max(errors[kind], key=errors[kind].__getitem__)
        line = f"{model} in bf16, {kind}: the worst gradient is {worst}'s"
        holds = all(error <= most for error in errors[kind].values())
        error = errors[kind][worst]
        yield judged(holds and error > 1e-4, f"{line}, off by {error:.1e} (1e-4 to {most:g})")
    error = abs(mixed_loss / exact_loss - 1)
    yield judged(error <= 3e-4, f"its loss is off by {error:.1e} (at most 3e-4)")
    again, _ = first_gradients(host, f"{flags} --precision bf16", files)
    yield compared("the same run again", again, mixed, 0, "gradients")


def transformer(host: Host) -> Lines:
    files = ["--data_dir", write_bands(host.new_folder(), side=12, count=21)]
    flags = f"{VIT} {FOUR_STEPS} --drop-path 0.2"
    cpu = host.train(f"{flags} --device cpu", *files).weights
    graph = host.train(flags, *files).weights
    yield compared("vit, against the CPU", graph, cpu)
    yield compared("the same run again", host.train(flags, *files).weights, graph, 0)
    plain = host.train(f"{flags} --reference", *files).weights
    yield compared("the same with `--reference`", plain, cpu)
    yield from gradients_in_bf16(host, "vit", f"{flags} {FUSED} --global-batch-size 21", files)


def bert(host: Host) -> Lines:
    folder, chance = host.new_folder(), np.random.default_rng(0)
    folder.mkdir(exist_ok=True)
    words = [f"w{i}" for i in range(300)]
    (folder / "vocab.txt").write_text("\n".join(["[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]", *words]))
    lines = (" ".join(chance.choice(words, chance.integers(0, 9))) for _ in range(200))
    (folder / "text.txt").write_text("\n".join(lines))
    files = ["--data_dir", folder, "--vocab-file", folder / "vocab.txt"]
    flags = "--model megatron-bert --num-layers 2 --hidden-size 16 --num-attention-heads 2"
    flags += f" --seq-length 24 --split 4,1 --eval-iters 1 --optimizer sgd {FOUR_STEPS}"
    cpu = host.train(f"{flags} --device cpu", *files).weights
    graph = host.train(flags, *files).weights
    yield compared("megatron-bert, against the CPU", graph, cpu)
    yield compared("the same run again", host.train(flags, *files).weights, graph, 0)
    for model in ("bert", "megatron-bert"):
        wider = f"{flags} --model {model} {FUSED} --global-batch-size 16"
        yield from gradients_in_bf16(host, model, wider, files)


def distance(one: Weights, other: Weights) -> float:
    """Without batch norm's statistics, which move even at a learning rate of 0."""
    trained = [name for name in other if ".running_" not in name]
    return math.sqrt(sum(np.square(one[name] - other[name]).sum() for name in trained))


def mixed_precision(host: Host) -> Lines:
    """The steps move few weights by 0.02, so the error is also held against how far they went."""
    small = write_bands(host.new_folder(), side=12, count=21)
    recipes = {"cnn": f"--model cnn {FOUR_STEPS}"}
    if not host.rehearsal:  # it takes the emulator too long
        # Batch norm magnifies rounding: PyTorch's autocast is 14% off here, and 50% on 4 images.
        recipes["resnet18"] = "--model resnet18 --max-steps 1"
    for model, flags in recipes.items():
        files = ["--data_dir", small]
        if model == "resnet18":
            files += ["--init", steady_resnet(host, small)]
        mixed, again, exact, start = (
            host.train(f"{flags} {more}", *files).weights
            for more in [*["--precision bf16"] * 2, "--device cpu", "--device cpu --lr 0"]
        )
        yield compared(f"{model} in bf16, against the CPU", mixed, exact, 0.02)
        share = distance(mixed, exact) / distance(exact, start)
        yield judged(
            1e-4 < share < 0.3, f"the error is {share:.2%} of their change (from 0.01% to 30%)"
        )
        yield compared("the same run again", again, mixed, 0)


def streaming(host: Host) -> Lines:
    """Each epoch ends with a short batch."""
    files = ["--data_dir", write_class_folders(host.new_folder(), count=53)]
    plain = "--model linear --lr 0.02 --image-size 12 --batch_size 8 --max-steps 20 --stream"
    cpu = host.train(f"{plain} --device cpu", *files).weights
    yield compared("`--stream`, against the CPU", host.train(plain, *files).weights, cpu)

    # The ring of pinned buffers holds three such batches, so each epoch goes round it.
    large = f"{plain} --lr 1e-5 --image-size 210 --batch_size 4 --max-steps 9"
    cpu = host.train(f"{large} --device cpu", *files).weights
    yield compared("the same with large images", host.train(large, *files).weights, cpu)

    flags = f"{plain} --augment rrc,flip --color-jitter 0.4 --reprob 0.5 --mixup 0.8 --cutmix 1"
    flags += " --label-smoothing 0.1 --momentum 0.9 --model-ema --model-ema-decay 0.8"
    dumps = f"{flags} --dump-batches 8"
    on_cpu, dumping = host.train(f"{dumps} --device cpu", *files), host.train(dumps, *files)
    own, expected = (
        {
            f"{step} {name}": tensor
            for step in range(8)
            for name, tensor in load_file(run.folder / f"batch-{step}.safetensors").items()
        }
        for run in (dumping, on_cpu)
    )
    yield compared("erased and mixed batches, against the CPU", own, expected, what="values")

    # A dump waits for the GPU, which could hide a buffer that is filled too soon.
    whole = host.train(flags, *files)
    yield compared("their moving average, against the CPU", whole.weights, on_cpu.weights)
    top5, cpu_top5 = ([epoch["test_top5"] for epoch in run.epochs] for run in (whole, on_cpu))
    yield judged(top5 == cpu_top5, f"top-5 by epoch: {top5}, and on the CPU {cpu_top5}")
    one_worker = host.train(f"{flags} --num-workers 1", *files).weights
    yield compared("the same with one worker", one_worker, whole.weights, 0)
    checkpoint = host.train(f"{flags} --max-steps 10", *files).folder / "checkpoint-10.safetensors"
    resumed = host.train(flags, *files, "--resume", checkpoint).weights
    if "resuming from" not in host.output():
        raise Failed("The run did not resume.")
    yield compared("the same, resumed in mid-epoch", resumed, whole.weights, 0)
    if host.lacks("NCCL"):
        yield "SKIPPED: Two ranks need NCCL."
    else:
        shared = host.train(f"{flags} --global-batch-size 8", *files, ranks=2).weights
        yield compared(f"{ranks_named(host, 2)}, against the CPU", shared, on_cpu.weights)


def fine_tuning(host: Host) -> Lines:
    small = write_bands(host.new_folder(), side=12, count=24)
    starts = {model: steady_resnet(host, small, model) for model in ["resnet18", "resnet50"]}
    decaying = "--weight-decay 0.1 --decay-all=false --model-ema --model-ema-decay 0.5"
    for model, frozen, more in [
        ("resnet18", "conv1,bn1,layer3", f"--freeze conv1,bn1,layer3 {decaying}"),
        ("resnet18", "conv1,bn1,layer", "--freeze backbone"),
        ("resnet50", "", ""),
    ]:
        recipe = f"--model {model} {more}".strip()
        flags = f"{recipe} {few_steps(host)}" + " --max-steps 1" * (host.rehearsal and not frozen)
        files = ["--data_dir", small, "--init", starts[model]]
        cpu = host.train(f"{flags} --device cpu", *files).weights
        weights = host.train(flags, *files).weights
        yield compared(f"`{recipe}`, against the CPU", weights, cpu)
        if frozen:
            start = load_file(starts[model])
            names = [name for name in start if name.startswith(tuple(frozen.split(",")))]
            before, after = ({name: side[name] for name in names} for side in (start, weights))
            yield compared("what is frozen, against its start", after, before, 0)


def several_ranks(host: Host) -> Lines:
    most = max(2, host.gpus)
    batch = 32 if host.rehearsal and most == 2 else 64
    flags = short_run(host, RECIPES[1]) + f" --global-batch-size {batch}"
    cpu = host.train(f"{flags} --device cpu").weights
    # The dense kernel does not accumulate, and has one all-reduce. With dropout there are buckets.
    dropout = f"--dropout 0.1 --batch_size {batch // 2}"
    dropped = host.train(f"{flags} {dropout} --device cpu").weights
    for ranks, more, expected in [
        (2, "--reference", cpu),
        (most, f"--batch_size {math.ceil(batch / most)}", cpu),
        (2, f"{dropout} --bucket-mb 0", dropped),
        (most, "--dropout 0.1 --batch_size 8 --bucket-mb 25", dropped),
    ]:
        weights = host.train(f"{flags} {more}", ranks=ranks).weights
        yield compared(f"{ranks_named(host, ranks)}, `{more}`, against the CPU", weights, expected)
    flags += " --batch_size 16 --reproducible"
    alone = host.train(flags).weights
    yield compared("`--reproducible`, against the CPU", alone, cpu)
    for more in ["--shard-optimizer", "--verify-every 5"]:
        weights = host.train(f"{flags} {more}", ranks=most).weights
        yield compared(f"the same on {most} ranks with `{more}`", weights, alone, 0)


def minimal(host: Host) -> Lines:
    """Each epoch ends with a short batch."""
    bands = write_bands(host.new_folder(), side=28, count=103)
    flags = ["--data_dir", bands, "--epochs", 2, "--batch_size", 8, "--no-shuffle"]
    zeros = {"net.weight": np.zeros((10, 784), "f"), "net.bias": np.zeros(10, "f")}
    save_file(zeros, bands / "zeros.safetensors")
    for ranks in [1, 2]:
        same = f"--device cpu --global-batch-size {8 * ranks}"
        cpu = host.train(same, "--init", bands / "zeros.safetensors", *flags).weights
        folder = host.new_folder()
        host.run(*host.on_ranks(ranks, host.minimal, *flags), folder=folder)
        weights = load_file(folder / "model.safetensors")
        yield compared(
            f"{ranks_named(host, ranks)}, against ddp_mnist on the CPU", weights, cpu, 1e-6
        )


def stop(host: Host) -> Lines:
    out = host.new_folder()
    # mpiexec has a status of its own, so each rank's shell notes the rank's.
    noting = '"$@" & echo $! >pid$CHECKED_RANK; wait $!; echo $? >status$CHECKED_RANK'
    flags = ["--device", "cuda", "--epochs", 1_000_000, "--output-dir", "run"]
    flags += ["--data_dir", write_bands(host.new_folder(), side=12, count=300)]
    with host.started(host.on_ranks(2, "sh", "-c", noting, "sh", host.program, *flags), out) as job:
        host.wait_for("Epoch 1,", job)
        os.kill(int((out / "pid1").read_text()), signal.SIGTERM)
        start = time.monotonic()
        try:
            job.wait(STOP_SECONDS * host.slowdown)
        except subprocess.TimeoutExpired as late:
            raise Failed(f"The ranks had not ended {late.timeout:.0f} s after SIGTERM.") from None
    took = "" if host.rehearsal else f" in {time.monotonic() - start:.1f} s"
    if re.search(r"warning: .*shut", host.output()):
        raise Failed("NCCL did not shut down in good order.")
    statuses = [file.read_text().strip() for file in sorted(out.glob("status?"))]
    saved = re.search(r"saved (run/checkpoint-\d+\.safetensors)", host.output())
    if statuses != ["75", "75"] or not saved or not (out / saved[1]).exists():
        raise Failed(f"Both ranks were to save and end with status 75. They ended with {statuses}.")
    yield f"{ranks_named(host, 2)}: SIGTERM to one saved the run, and both ended{took} with 75"


def cluster_check(host: Host) -> Lines:
    for ranks in [1] + [max(2, host.gpus)] * (not host.lacks("NCCL")):
        flags = ["--device", "cuda", "--data_dir", host.data, "--output-dir", host.new_folder()]
        command = ["env", "-u", "NCCL_DEBUG", host.program, "check"]  # or no transport is named
        output = host.run(*host.on_ranks(ranks, *command, *flags))
        yield f"{ranks_named(host, ranks)}:\n\n```\n{output.strip()}\n```\n"


def accuracy(host: Host) -> Lines:
    mlp = "--model mlp --optimizer adamw --precision"
    cnn = "--model cnn --optimizer adamw --epochs 3 --precision"
    runs = [(f"{mlp} fp32", 0.973), (f"{cnn} fp32", 0.984)]
    for precision in ["tf32", "bf16"]:
        runs += [(f"{mlp} {precision}", 0.97), (f"{cnn} {precision}", 0.98)]
    small: list[object] = []
    if host.rehearsal:
        small += ["--data_dir", write_bands(host.new_folder(), side=12, count=80)]
        small += ["--batch_size", 8, "--lr", 0.005, "--epochs", 3, "--hidden", "64,32"]
    for flags, least in runs:
        try:
            best = max(host.train(flags, *small).accuracies)
        except Skipped as why:
            yield f"SKIPPED: `{flags}`: {why}"
        else:
            yield judged(
                best >= least, f"`{flags}`: {best:.4f} in the best epoch (at least {least})"
            )


@dataclass
class Check:
    lines: Callable[[Host], Lines]
    needs: str = ""  # the preparations that must have passed
    seconds: float = math.inf  # after which it counts as hanging


# Each runs once, when a check first needs it.
PREPARATIONS = {
    "configure": Check(configure),
    "build": Check(lambda host: build(host, host.program), "configure"),
    "machine": Check(machine, "build", 60),
    "data": Check(data, "build", 60),
    "nccl": Check(nccl, "machine"),
    "pytorch": Check(speed.pytorch, "machine", 60),
    "peers": Check(speed.compile_peers, "pytorch data"),
    "build-tests": Check(lambda host: build(host, host.operations), "machine"),
    "build-gpt2": Check(build_gpt2, "machine"),
    "build-minimal": Check(lambda host: build(host, host.minimal), "nccl"),
}


def speed_check(workload: str, precision: str, needs: str = "peers") -> Check:
    return Check(speed.Contest(workload, precision), needs, 300)


CHECKS = {
    "operations": Check(operations, "build-tests", 120),
    "training": Check(training, "machine data", 60),
    "main-job": Check(main_job, "machine data", 45),
    "dense-kernel": Check(dense_kernel, "machine data", 60),
    "cublas-loading": Check(cublas_loading, "machine data", 30),
    "convolutions": Check(convolutions, "machine", 60),
    "transformer": Check(transformer, "machine", 30),
    "bert": Check(bert, "machine", 30),
    "mixed-precision": Check(mixed_precision, "machine", 60),
    "ranks": Check(several_ranks, "nccl data", 60),
    "streaming": Check(streaming, "machine", 60),
    "fine-tuning": Check(fine_tuning, "machine", 90),
    "minimal": Check(minimal, "build-minimal", 30),
    "stop": Check(stop, "nccl", 40),
    "check": Check(cluster_check, "machine data", 45),
    "accuracy": Check(accuracy, "machine data", 90),
    "memcheck": Check(memcheck, "build-tests", 240),
    "cifar-run": Check(speed.cifar_run, "machine", 90),
    "speed-linear": speed_check("linear", "fp32"),
    "speed-mlp": speed_check("mlp", "fp32"),
    "speed-cnn": speed_check("cnn", "fp32"),
    "speed-resnet18": speed_check("resnet18", "tf32"),
    "speed-resnet18-bf16": speed_check("resnet18", "bf16"),
    "speed-resnet18-fp32": speed_check("resnet18", "fp32"),
    "speed-resnet50": speed_check("resnet50", "bf16"),
    "speed-deit-tiny": speed_check("deit_tiny", "bf16"),
    "speed-deit-small": speed_check("deit_small", "bf16"),
    "speed-vit-base": speed_check("vit_base", "bf16"),
    "speed-deit-job": speed_check("deit_job", "bf16"),
    "speed-bert-base": speed_check("bert_base", "bf16"),
    "speed-bert-large": speed_check("bert_large", "bf16"),
    "speed-bert-large-short": speed_check("bert_large_short", "bf16"),
    "speed-gpt2": speed_check("gpt2", "bf16", needs="peers build-gpt2"),
    "racecheck": Check(racecheck, "build-tests", 480),
}
