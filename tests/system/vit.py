"""Vision transformers against timm's and Hugging Face's. Both train and score in fp64."""

import copy
import functools
import json
import os
import random

import numpy as np
import torch
from fine_tuning_hub import DEIT
from fine_tuning_support import PHOTOS, new_folder, ours, random_crops, run_named, write_classes
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

CLASSES, SAMPLES, BATCH, SIZE = 5, 43, 12, (12, 20)
SMALL = "--model vit --num-layers 2 --hidden-size 24 --num-attention-heads 3 --patch-size 4"
# Four steps, the last of 7 samples. Every rank accumulates.
RECIPE = (
    f"--epochs 1 --no-shuffle --global-batch-size {BATCH} --batch_size 3 "
    "--lr 0.05 --momentum 0.9 --weight-decay 0.05"
)


def gap_between(own, expected):
    assert own.keys() == expected.keys(), own.keys() ^ expected.keys()
    # Unlike Python's, this max keeps a NaN.
    return torch.stack([(own[name] - expected[name]).abs().max() for name in own]).max().item()


def roughened(net):
    """From the usual start attention is uniform and GELU straight, and a swapped bias is unseen."""
    torch.manual_seed(0)
    for tensor in net.parameters():
        tensor.data += 0.15 * torch.randn_like(tensor)
    return net


def write_noise(count, channels, size):
    """Returns the folder, and what a model gets of it. Both splits are the same."""
    pixels = np.random.default_rng(0).integers(0, 256, (count, *size, channels), np.uint8)
    labels, data = np.arange(count) % CLASSES, new_folder()
    np.savez(data / "noise.npz", x_train=pixels, y_train=labels, x_test=pixels, y_test=labels)
    return data, torch.tensor(pixels).permute(0, 3, 1, 2).double() / 127.5 - 1, torch.tensor(labels)


def train_ours(flags, **how):
    """Returns the weights and the test loss."""
    out = new_folder()
    ours(f"{flags} --output-dir {out}", **how)
    last = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
    return load_file(out / "model.safetensors"), last["test_loss"]


def small_vit():
    from timm.models import VisionTransformer

    return VisionTransformer(SIZE, 4, num_classes=CLASSES, embed_dim=24, depth=2, num_heads=3)


@functools.cache
def four_steps_of_timm():
    """Returns the flags of the same run, its first and last weights, and its test loss."""
    from timm.optim import create_optimizer_v2

    data, pixels, labels = write_noise(SAMPLES, 3, SIZE)
    net, file = roughened(small_vit()), new_folder() / "start.safetensors"
    start = copy.deepcopy(net.state_dict())
    save_file(start, file)
    sgd = create_optimizer_v2(net.double(), "momentum", 0.05, momentum=0.9, weight_decay=0.05)
    for images, targets in zip(pixels.split(BATCH), labels.split(BATCH), strict=True):
        sgd.zero_grad()
        nn.functional.cross_entropy(net(images), targets).backward()
        sgd.step()
    loss = nn.functional.cross_entropy(net(pixels), labels).item()
    return f"{SMALL} {RECIPE} --data_dir {data} --init {file}", start, net.state_dict(), loss


def expect_timms_steps(more="", **how):
    flags, start, end, loss = four_steps_of_timm()
    assert all((end[name] - start[name]).abs().max() > 1e-3 for name in end)
    own, own_loss = train_ours(f"{flags} {more}", **how)
    small_vit().load_state_dict(own, strict=True)
    gap = gap_between(own, end)
    print(f"four steps {more} {how}: weights differ by {gap:.1e}")
    assert gap <= 2e-5 and abs(own_loss - loss) <= 2e-5, (own_loss, loss)
    return own


def steps_on_the_cpu():
    for ranks in [1, 3]:
        for path in ["", "--reference"]:
            expect_timms_steps(f"--device cpu {path}", ranks=ranks)


def steps_on_the_emulator():
    flags, start, _, _ = four_steps_of_timm()
    for ranks in [1, 3]:
        exact = expect_timms_steps(ranks=ranks, emulated=True)
        mixed, _ = train_ours(f"{flags} --precision bf16", ranks=ranks, emulated=True)
        gap = gap_between(mixed, exact)
        print(f"bf16 on {ranks} ranks: weights differ from fp32's by {gap:.1e}")
        assert 1e-5 < gap <= 0.02
        # Most tensors move by less than 0.02 in all.
        for name, tensor in exact.items():
            assert (mixed[name] - tensor).norm() < (tensor - start[name]).norm() / 10, name


def first_weights():
    """DeiT-tiny for grey images of another size. The step is too small to change a weight."""
    import timm

    data, pixels, labels = write_noise(CLASSES, 1, (32, 48))
    model = "deit_tiny_patch16_224"
    own, loss = train_ours(f"--device cpu --model {model} --data_dir {data} --epochs 1 --lr 1e-20")
    torch.manual_seed(0)
    net = timm.create_model(model, num_classes=CLASSES, in_chans=1, img_size=(32, 48))
    for name, theirs in net.state_dict().items():
        tensor, spread = own[name], theirs.std()
        assert tensor.dtype == theirs.dtype, name
        if spread == 0:
            assert (tensor - theirs).abs().max() < 1e-12, name
            continue
        error = 5 / theirs.numel() ** 0.5
        assert abs(tensor.mean()) < error * spread and abs(tensor.std() / spread - 1) < error, name
        # This tells a normal distribution from a uniform one, and from one that is cut at 2 std.
        assert (tensor.abs().max() > 2.3 * spread) == (theirs.abs().max() > 2.3 * spread), name
    assert not own["blocks.0.mlp.fc1.weight"].equal(own["blocks.1.mlp.fc1.weight"])
    net.load_state_dict(own, strict=True)
    assert abs(nn.functional.cross_entropy(net.double()(pixels), labels) - loss) < 1e-5


def predict(flags, files):
    answers = json.loads(ours(f"predict --json {flags}", *files))
    return torch.tensor([answer["probabilities"] for answer in answers]), answers


def pretrained():
    import timm
    from torchvision.transforms import InterpolationMode

    names = ["chelsea.png", "coffee.png", "rocket.jpg", "camera.png"]
    for size, count in [(None, 4), ((256, 256), 1), ((112, 112), 2), ((96, 240), 2)]:
        files = [PHOTOS / name for name in names[:count]]
        flag = "--image-size {}x{}".format(*size) if size else ""
        own, _ = predict(f"--checkpoint hf-hub:{DEIT} {flag}", files)
        net = timm.create_model(f"hf-hub:{DEIT}", pretrained=True, img_size=size).eval()
        config = timm.data.resolve_model_data_config(net, {"input_size": size and (3, *size)})
        transform = timm.data.create_transform(**config)
        # As in augment.py: timm forgets to pass it on for an input that is not square.
        transform.transforms[0].interpolation = InterpolationMode(config["interpolation"])
        with torch.no_grad():
            logits = net(torch.stack([transform(Image.open(f).convert("RGB")) for f in files]))
        expected = logits.softmax(1)
        gap = (own - expected).abs().max().item()
        print(f"{DEIT} {flag}: probabilities differ by {gap:.1e}")
        assert gap <= 0.01 and expected.max() > 0.3, expected.max()
        assert own.argmax(1).equal(expected.argmax(1))

    # A probability hardly tells one bicubic filter from another.
    data, _, _ = write_noise(CLASSES, 3, size)
    flags = "--image-size {}x{} --freeze backbone --max-steps 1 --batch_size 1".format(*size)
    own, _ = train_ours(f"--device cpu --init hf-hub:{DEIT} --data_dir {data} {flags}")
    gap = (own["pos_embed"] - net.pos_embed).abs().max().item()
    print(f"resampled positions differ by {gap:.1e}")
    assert gap <= 2e-5


@functools.cache
def photos():
    """Returns the folder, its test files and their labels. They have the models' usual size."""
    crops = random_crops("astronaut.png", 6, random.Random(0))
    images = [(crop.resize((16, 16)), "png", {}) for crop in crops]
    data, _, files = write_classes(images, images, 3)
    return data, files, torch.tensor([int(file.parent.name) for file in files])


def save_their_vit(kind, preprocessing=None, **changes):
    """Returns the folder, the model, and the photos as their processor prepares them."""
    import transformers

    transformers.logging.disable_progress_bar()
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3, "patch_size": 4}
    sizes |= {"intermediate_size": 40, "image_size": 16, "num_labels": 3}
    config = transformers.ViTConfig(**sizes | changes)
    net, folder = roughened(getattr(transformers, kind)(config)).eval(), new_folder()
    net.save_pretrained(folder)
    # From version 5, the plain name resizes with torchvision, which rounds otherwise.
    maker = getattr(transformers, "ViTImageProcessorPil", transformers.ViTImageProcessor)
    processor = maker(
        size=dict.fromkeys(["height", "width"], config.image_size), **preprocessing or {}
    )
    if preprocessing:
        processor.save_pretrained(folder)
    pixels = processor([Image.open(file) for file in photos()[1]], return_tensors="pt")
    return folder, net, pixels["pixel_values"].double()


def in_fp64(net, pixels):
    with torch.no_grad():
        return copy.deepcopy(net).double()(pixels)[0]


def expect_logits(logits, flags, what, bound=1e-5):
    """From both predict and eval. Returns predict's answers."""
    data, files, labels = photos()
    own, answers = predict(flags, files)
    gap = (own - logits.softmax(1)).abs().max().item()
    print(f"{what}: probabilities differ by {gap:.1e}")
    assert gap <= bound
    scores = json.loads(ours(f"eval --json --device cpu --data_dir {data} {flags}"))
    assert abs(scores["test_loss"] - nn.functional.cross_entropy(logits, labels)) <= bound, what
    return answers


def train_head(flags):
    """One step, too small to change a weight. Returns the model's file."""
    out = new_folder()
    step = "--device cpu --freeze backbone --lr 1e-20 --epochs 1"
    ours(f"{flags} {step} --data_dir {photos()[0]} --output-dir {out}")
    return out / "model.safetensors"


def their_folders():
    names = ["00", "01", "02"]
    bicubic = {"resample": 3, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
    for what, preprocessing, changes in [
        ("no preprocessor_config.json", None, {}),
        ("bicubic resize", bicubic, {"image_size": 12, "id2label": dict(enumerate(names))}),
        ("not normalised", {"do_normalize": False}, {"layer_norm_eps": 1e-2}),
        ("gelu_new, no qkv bias", None, {"hidden_act": "gelu_new", "qkv_bias": False}),
    ]:
        folder, net, pixels = save_their_vit("ViTForImageClassification", preprocessing, **changes)
        logits = in_fp64(net, pixels)
        answers = expect_logits(logits, f"--checkpoint {folder}", what)
        if "id2label" in changes:
            assert [answer["name"] for answer in answers] == [names[i] for i in logits.argmax(1)]
        expect_logits(
            logits, f"--checkpoint {train_head(f'--init {folder}')}", f"{what}, by --init"
        )

    # Our bilinear squash rounds in doubles, so some of its bytes are one off Pillow's.
    folder, net, pixels = save_their_vit(
        "ViTForImageClassification", {"resample": 2}, image_size=12
    )
    expect_logits(in_fp64(net, pixels), f"--checkpoint {folder}", "bilinear resize", bound=1e-3)


def their_other_folders():
    """Shards, a centre crop, and a model of timm's as timm and transformers save it."""
    import timm
    import transformers

    folder, net, _ = save_their_vit("ViTForImageClassification", image_size=12)
    (folder / "model.safetensors").unlink()
    net.save_pretrained(folder, max_shard_size="10KB")
    maker = getattr(transformers, "ViTImageProcessorPil", transformers.ViTImageProcessor)
    processor = maker(size={"shortest_edge": 14}, do_center_crop=True, crop_size=12, resample=3)
    processor.save_pretrained(folder)
    images = [Image.open(file) for file in photos()[1]]
    pixels = processor(images, return_tensors="pt")["pixel_values"].double()
    expect_logits(in_fp64(net, pixels), f"--checkpoint {folder}", "shards and a crop")

    args = {"img_size": 16, "patch_size": 4, "embed_dim": 24, "depth": 2, "mlp_ratio": 1.5}
    net = roughened(timm.create_model("vit_small_patch32_224", num_classes=3, **args)).eval()
    plain, wrapped = new_folder(), new_folder()
    timm.models._hub.save_for_hf(net, plain, {"label_names": ["00", "01", "02"]}, args)
    transformers.TimmWrapperForImageClassification.from_pretrained(plain).save_pretrained(wrapped)
    config = timm.data.resolve_data_config({"img_size": 16}, model=net)
    pixels = torch.stack([timm.data.create_transform(**config)(image) for image in images])
    logits = net.double()(pixels.double()).detach()
    for folder in [plain, wrapped]:
        expect_logits(logits, f"--checkpoint {folder}", "model_args")


def their_bare_files():
    """From version 5, a state_dict() has other names than a saved folder."""
    folder, net, pixels = save_their_vit("ViTForImageClassification")
    logits, files = in_fp64(net, pixels), new_folder()
    (folder / "model.safetensors").rename(files / "bare.safetensors")
    assert os.listdir(folder) == ["config.json"]
    torch.save(net.state_dict(), files / "state_dict.pth")
    torch.save({"model": net.state_dict(), "epoch": 3}, files / "wrapped.pth")
    torch.save({"model": load_file(files / "bare.safetensors")}, files / "older_names.pth")
    for file in sorted(files.iterdir()):
        expect_logits(
            logits, f"--model {folder} --mean 0.5 --std 0.5 --checkpoint {file}", file.name
        )
    sizes = f"{SMALL} --ffn-hidden-size 40 --layer-norm-eps 1e-12 --image-size 16"
    saved = train_head(f"{sizes} --init {files / 'wrapped.pth'}")
    expect_logits(logits, f"--checkpoint {saved}", "sizes from flags")

    afresh = load_file(train_head(f"--model {folder}"))
    shapes = [{name: own.shape for name, own in w.items()} for w in [afresh, load_file(saved)]]
    assert shapes[0] == shapes[1]
    assert sum(own.numel() for own in afresh.values()) == net.num_parameters()


def their_headless_model():
    folder, net, pixels = save_their_vit("ViTModel")
    saved = train_head(f"--init {folder}")
    own, features = load_file(saved), in_fp64(net, pixels)[:, 0]
    assert own["head.weight"].std() > 0.01
    logits = features @ own["head.weight"].double().T + own["head.bias"]
    expect_logits(logits, f"--checkpoint {saved}", "ViTModel with a new head")


if __name__ == "__main__":
    torch.set_num_threads(1)
    run_named(globals())
