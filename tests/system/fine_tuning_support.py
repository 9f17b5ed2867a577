"""What the scripts of against_timm.h share. It imports no PyTorch, which takes seconds."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

PHOTOS = Path(importlib.util.find_spec("skimage").origin).parent / "data"


def photo(name):
    return Image.open(PHOTOS / name)


def new_folder():
    """Relative, since the working folder has a space in its name."""
    return Path(Path(tempfile.mkdtemp(dir=".")).name)


def ours(flags, *more, ranks=1, emulated=False):
    """It must succeed. Returns what it printed. Only `flags` is split at spaces."""
    launcher = [os.environ["MPIEXEC"], "-n", ranks] if ranks > 1 else []
    program = [os.environ["DDP_PROGRAM"]]
    if emulated:
        machine = ["env", "-u", "CUDA_VISIBLE_DEVICES", f"DDP_EMULATOR_GPUS={ranks}"]
        program = [*machine, f"{program[0]}_emulated"]
        more = [*more, "--device", "cuda", "--timeout", 60]
    command = [*launcher, *program, *flags.split(), *more]
    command = [*map(str, command), "--mirror", "http://127.0.0.1:1/"]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, f"{' '.join(command)}\n{done.stdout}{done.stderr}"
    return done.stdout


def write_classes(train, test, classes):
    """Class folders of (image, suffix, Pillow's options) triples, which are dealt out in runs.

    Returns the data's folder, and each split's files in the program's order.
    """
    data, files = new_folder(), {}
    for split, images in [("train", train), ("test", test)]:
        files[split] = []
        for i, (image, suffix, options) in enumerate(images):
            file = data / split / f"{i * classes // len(images):02}" / f"{i:05}.{suffix}"
            file.parent.mkdir(parents=True, exist_ok=True)
            image.save(file, **options)
            files[split].append(file)
    return data, files["train"], files["test"]


def random_crops(name, count, chance):
    whole = photo(name).convert("RGB")
    for _ in range(count):
        width, height = (int(side * chance.uniform(0.4, 0.8)) for side in whole.size)
        left, top = chance.randrange(whole.width - width), chance.randrange(whole.height - height)
        yield whole.crop((left, top, left + width, top + height)).reduce(2)


def run_named(functions):
    """Runs the functions that the command line names, each with the same seed in every run."""
    for name in sys.argv[1:]:
        if torch := sys.modules.get("torch"):
            torch.manual_seed(0)
        functions[name]()
