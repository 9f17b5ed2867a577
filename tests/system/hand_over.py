"""Runs the manual's lines of Python on runs' folders, and compares them with `predict`."""

import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import torch
from fine_tuning_support import ours, photo, random_crops, run_named, write_classes
from safetensors.torch import load_file

DOCS = Path(__file__).parents[2] / "docs"
VIT = "--model vit --num-layers 2 --hidden-size 24 --num-attention-heads 2 --patch-size 8"


def run_from_manual(page, heading, edit=lambda code: code):
    code = (DOCS / page).read_text().split(heading)[1].split("```python\n")[1].split("```")[0]
    variables = {}
    exec(edit(code), variables)
    return variables


def in_timm():
    chance = random.Random(0)
    names = ["astronaut.png", "chelsea.png", "coffee.png"]
    photo("rocket.jpg").save("new.jpg")
    for mode, flags in [
        ("RGB", "--model resnet18 --image-size 40 --augment rrc --mean 0.4,0.5,0.6 --std 0.2"),
        ("RGB", "--model deit_tiny_patch16_224 --image-size 32 --interpolation bicubic"),
        ("RGB", f"{VIT} --image-size 16x24 --ffn-hidden-size 50 --hidden-act gelu_new"),
        ("L", f"{VIT} --image-size 16 --crop-pct 0.9 --no-qkv-bias --hidden-act relu"),
        ("L", "--model resnet18 --image-size 32"),
    ]:
        crops = [crop.convert(mode) for name in names for crop in random_crops(name, 4, chance)]
        images = [(crop, "png", {}) for crop in crops]
        data, _, _ = write_classes(images, images, classes=3)
        ours(
            f"{flags} --opt adamw --epochs 3 --output-dir runs/photos --overwrite --data_dir", data
        )
        (answer,) = json.loads(ours("predict --checkpoint runs/photos --json new.jpg"))
        seen = run_from_manual(
            "images.md", "## In timm", lambda code, mode=mode: code.replace('"RGB"', repr(mode))
        )
        gap = (seen["probabilities"] - torch.tensor(answer["probabilities"])).abs().max().item()
        assert gap <= 1e-3, (flags, gap)
        assert seen["model"].pretrained_cfg["label_names"] == ["00", "01", "02"]
        saved = load_file("runs/photos/model.safetensors")
        assert all(value.equal(saved[name]) for name, value in seen["model"].state_dict().items())
        print(f"{flags}: probabilities differ by {gap:.1e}")
    best = "runs/photos/best.safetensors"
    model = seen["timm"].create_model("local-dir:runs/photos", checkpoint_path=best)
    assert model.fc.weight.equal(load_file(best)["fc.weight"])


def in_transformers():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "fine", "dull", "film", "."]
    Path("vocab.txt").write_text("\n".join(words))
    Path("text.txt").write_text("A fine film.\nA dull film.\nA film.\n\n" * 40)
    flags = "--model bert --num-layers 1 --hidden-size 16 --num-attention-heads 2 --seq-length 16"
    flags += " --max-position-embeddings 32 --vocab-file vocab.txt --data-path text.txt --split 1"
    flags += " --batch_size 2 --train-iters 50 --lr 0.01 --resume auto --output-dir runs/bert"
    shutil.rmtree("runs", ignore_errors=True)
    embedding = "bert.embeddings.word_embeddings.weight"
    stopping = ["--time-limit", "1e-6"]
    for more, status, latest in [
        (stopping, 75, "checkpoint-1"),
        (stopping, 75, "checkpoint-2"),
        ([], 0, "model"),
    ]:
        done = subprocess.run([os.environ["DDP_PROGRAM"], *flags.split(), *more], text=True)
        assert done.returncode == status
        seen = run_from_manual("bert.md", "## In transformers")
        assert seen["tokenizer"].model_max_length == 32
        assert seen["batch"]["input_ids"][0].tolist() == [2, 5, 6, 8, 9, 3]
        expected = load_file(f"runs/bert/{latest}.safetensors")[embedding]
        assert seen["model"].state_dict()[embedding].equal(expected)
        assert seen["model"].classifier.weight.grad.abs().sum() > 0
        assert Path("runs/bert/stopped.safetensors").exists() == (status != 0)
        ours("predict --checkpoint runs/bert", "A [MASK] film.")


if __name__ == "__main__":
    torch.set_num_threads(1)
    run_named(globals())
