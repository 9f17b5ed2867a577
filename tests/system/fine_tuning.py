"""Trains timm's models on the batches that the program dumps, and compares the weights.

As twins.py does, it computes in fp64, from weights that keep every ReLU well on or well off.
"""

import copy
import functools
import json
import random

import timm
import timm.optim
import timm.utils
import torch
import torchvision
from fine_tuning_hub import BY_PYTHON, BY_US
from fine_tuning_support import PHOTOS, new_folder, ours, random_crops, run_named, write_classes
from PIL import Image
from safetensors.torch import load_file, save_file
from timm.loss import SoftTargetCrossEntropy
from torch import nn

CLASSES, STEPS, SIZE, LR = 12, 3, 32, 0.001


@functools.cache
def photos():
    chance = random.Random(0)
    names = ["astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg"]
    images = [(crop, "jpg", {}) for name in names for crop in random_crops(name, 25, chance)]
    chance.shuffle(images)
    data, _, test = write_classes(images[:59], images[59:], CLASSES)
    transform = timm.data.create_transform(SIZE, crop_pct=0.875, mean=[0.5] * 3, std=[0.5] * 3)
    pixels = torch.stack([transform(Image.open(file)) for file in test])
    return data, pixels.double(), torch.tensor([int(file.parent.name) for file in test])


@functools.cache
def steady_start(model):
    torch.manual_seed(0)
    net = timm.create_model(model, num_classes=CLASSES)
    for layer in net.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.uniform_(layer.weight, 0.04, 0.06)
            layer.bias.data[0::2], layer.bias.data[1::2] = 0.4, -0.4
            nn.init.uniform_(layer.running_mean, -0.1, 0.1)
            nn.init.uniform_(layer.running_var, 1, 2)
    file = new_folder() / "start.safetensors"
    save_file(net.state_dict(), file)
    return file, net


def train_ours(flags, ranks=1):
    out = new_folder()
    ours(
        f"--device cpu --data_dir {photos()[0]} --image-size {SIZE} --augment rrc,flip {flags} "
        f"--global-batch-size 16 --max-steps {STEPS} --dump-batches {STEPS} --output-dir {out}",
        ranks=ranks,
    )
    return out


def expect_same_weights(own, expected, start, what):
    """Returns the largest gap. A frozen batch norm of timm's has no counter."""
    lost = own.keys() - expected.keys()
    assert expected.keys() <= own.keys() and all(name.endswith("tracked") for name in lost), what
    gaps, moves = [], []
    for name, tensor in own.items():
        end = expected.get(name, start[name])
        moves.append((end - start[name]).abs().max().item())
        gaps.append((tensor - end).abs().max().item())
        # The second bound tells where a tensor hardly moves.
        bound = min(1e-5, moves[-1] / 20 + 1e-7) if moves[-1] else 0
        assert gaps[-1] <= bound, (what, name, gaps[-1], moves[-1])
    assert max(moves) > 1e-4, what
    return max(gaps)


def expect_same_scores(out, net, what):
    _, pixels, labels = photos()
    with torch.no_grad():
        logits = net.double().eval()(pixels)
    own = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
    top1, top5 = (part.item() / 100 for part in timm.utils.accuracy(logits, labels, (1, 5)))
    assert abs(own["test_accuracy"] - top1) < 1e-6 and abs(own["test_top5"] - top5) < 1e-6, what
    return own["test_loss"], logits, top1, top5


def expect_same_training(
    flags="", model="resnet18", frozen=(), ema_decay=None, smoothing=0, decay_all=True, **optimizer
):
    file, first = steady_start(model)
    start, net = first.state_dict(), copy.deepcopy(first)
    out = train_ours(f"--model {model} --init {file} --lr {LR} --batch_size 16 {flags}")
    if frozen:
        timm.utils.freeze(net, frozen)
    net.double()
    sgd = timm.optim.create_optimizer_v2(
        net, "momentum", LR, filter_bias_and_bn=not decay_all, **{"momentum": 0} | optimizer
    )
    average = timm.utils.ModelEmaV2(net, ema_decay) if ema_decay else None
    for step in range(STEPS):
        batch = load_file(out / f"batch-{step}.safetensors")
        is_mixed = batch["labels"].ndim == 2
        assert is_mixed == ("mix" in flags)
        loss = SoftTargetCrossEntropy() if is_mixed else nn.CrossEntropyLoss()
        sgd.zero_grad()
        loss(net(batch["pixel_values"].double()), batch["labels"]).backward()
        sgd.step()
        if average:
            average.update(net)

    what = f"{model} {flags}".strip()
    result, saved = average.module if average else net, load_file(out / "model.safetensors")
    if average:
        checkpoint = load_file(out / f"checkpoint-{STEPS}.safetensors")
        assert all(checkpoint[f"ema.{name}"].equal(tensor) for name, tensor in saved.items())
        latest = {name: checkpoint[name] for name in saved}
        expect_same_weights(latest, net.state_dict(), start, what)
        # ModelEmaV2 averages batch norm's counters and rounds them down. We copy them, as V3 does.
        for name, counter in result.named_buffers():
            if name.endswith("num_batches_tracked"):
                counter.copy_(net.get_buffer(name))
    gap = expect_same_weights(saved, result.state_dict(), start, what)
    own_loss, logits, _, _ = expect_same_scores(out, result, what)
    expected = nn.functional.cross_entropy(logits, photos()[2], label_smoothing=smoothing)
    assert abs(own_loss - expected) < 1e-5, (what, own_loss, expected)
    print(f"{what}: weights differ by {gap:.1e}")
    return saved


def deep_resnets():
    for model in ["resnet34", "resnet50"]:
        saved = expect_same_training(model=model)
        with torch.device("meta"):
            twins = [timm.create_model(model, num_classes=CLASSES)]
            twins += [torchvision.models.get_model(model, num_classes=CLASSES)]
        for net in twins:
            assert all(saved[name].dtype == own.dtype for name, own in net.state_dict().items())
            net.load_state_dict(saved, strict=True, assign=True)


def mixed_targets():
    expect_same_training("--mixup 0.8 --cutmix 1 --label-smoothing 0.1", smoothing=0.1)


def average():
    expect_same_training("--model-ema --model-ema-decay 0.7", ema_decay=0.7)


def freezing():
    """Decay must leave a frozen tensor alone. In the middle it would hide the small gradients."""
    stem, middle = ["conv1", "bn1", "layer1"], ["layer2", "layer4.0.bn1", "layer4.1.conv1"]
    for prefixes, frozen, weight_decay in [
        (",".join(stem), stem, 0.01),
        (",".join(middle), middle, 0),
        ("backbone", [*stem, "layer2", "layer3", "layer4"], 0.01),
    ]:
        flags = f"--freeze {prefixes} --momentum 0.9 --weight-decay {weight_decay}"
        expect_same_training(flags, frozen=frozen, momentum=0.9, weight_decay=weight_decay)


def decay():
    expect_same_training("--weight-decay 0.1 --decay-all=false", decay_all=False, weight_decay=0.1)


def top5():
    """A linear model, since a steady ResNet ranks the classes alike for every image."""
    out = train_ours("--model linear --batch_size 4", ranks=3)
    layer = nn.Linear(3 * SIZE**2, CLASSES)
    saved = load_file(out / "model.safetensors")
    layer.load_state_dict({name.removeprefix("net."): tensor for name, tensor in saved.items()})
    _, logits, first, five = expect_same_scores(out, nn.Sequential(nn.Flatten(), layer), "top-5")
    four, six = (part.item() / 100 for part in timm.utils.accuracy(logits, photos()[2], (4, 6)))
    assert four < five < six
    print(f"top-1 {first:.4f} and top-5 {five:.4f}, as timm's")


def pretrained():
    """Offline, so each side reads one model that the other fetched."""
    names = "astronaut.png chelsea.png coffee.png rocket.jpg camera.png motorcycle_left.png"
    files = [PHOTOS / name for name in names.split()]
    for model in [BY_US, BY_PYTHON]:
        answers = json.loads(ours(f"predict --json --checkpoint hf-hub:{model}", *files))
        own = torch.tensor([answer["probabilities"] for answer in answers])
        net = timm.create_model(f"hf-hub:{model}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
        with torch.no_grad():
            expected = net(torch.stack([transform(Image.open(f).convert("RGB")) for f in files]))
        expected = expected.softmax(1)
        gap = (own - expected).abs().max().item()
        assert gap <= 0.01 and expected.max() > 0.5, (model, gap)
        assert [answer["class"] for answer in answers] == expected.argmax(1).tolist()
        print(f"{model}: probabilities differ by {gap:.1e}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    run_named(globals())
