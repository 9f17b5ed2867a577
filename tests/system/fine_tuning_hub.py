"""Fills HF_HOME from the real hub: some models by the program, and one by huggingface_hub.

It ends with status 77 if the hub cannot be reached.
"""

import os
import random
import sys
import urllib.request
from pathlib import Path

from fine_tuning_support import ours, random_crops, run_named

BY_US, BY_PYTHON = "timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"
DEIT = "timm/deit_tiny_patch16_224.fb_in1k"
BERT = "google-bert/bert-base-uncased"
GPT2 = "distilbert/distilgpt2"


def skip_without_hub(model):
    """Asked by a third client, so that a fault of our own downloader is no reason to skip."""
    endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    try:
        urllib.request.urlopen(f"{endpoint}/{model}/resolve/main/config.json", timeout=20).close()
    except OSError:
        sys.exit(77)


def fetch_by_us(model=BY_US):
    try:
        ours(f"download --init hf-hub:{model}")
    except AssertionError:
        skip_without_hub(model)
        raise


def fetch_deit():
    fetch_by_us(DEIT)


def fetch_bert():
    fetch_by_us(BERT)


def fetch_by_python(model=BY_PYTHON, more_files=()):
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    for file in ["config.json", "model.safetensors", *more_files]:
        if not isinstance(try_to_load_from_cache(model, file), str):
            skip_without_hub(model)
            hf_hub_download(model, file)


def fetch_gpt2():
    fetch_by_python(GPT2, ["vocab.json", "merges.txt"])


def write_three_classes():
    """Parts of three photos, in many sizes."""
    chance = random.Random(0)
    for name, file in [("cat", "chelsea.png"), ("coffee", "coffee.png"), ("rocket", "rocket.jpg")]:
        for i, image in enumerate(random_crops(file, 110, chance)):
            folder = Path("photos", "train" if i < 100 else "test", name)
            folder.mkdir(parents=True, exist_ok=True)
            image.save(folder / f"{i}.jpg")


if __name__ == "__main__":
    run_named(globals())
