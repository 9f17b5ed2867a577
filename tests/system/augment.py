"""Holds the batches of --dump-batches against timm, torchvision and Pillow.

Where pixels are compared, their functions get the program's own random numbers. Where distributions
are, they draw their own. All seeds are fixed, so no outcome is left to chance.
"""

import math
import random
from unittest import mock

import numpy as np
import timm.data
import torch
from fine_tuning_support import PHOTOS, new_folder, ours, photo, run_named, write_classes
from PIL import Image
from safetensors.torch import load_file
from scipy import stats
from timm.data import mixup, random_erasing, transforms
from torchvision import transforms as vision

MEAN, STD = timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
SEED = 5
ROUNDING = 2e-6  # of the normalisation in floats, where one step of a byte is 0.017
LEAST_P = 1e-3
FLIP, RESIZED_CROP, JITTER, MIX = 6, 7, 8, 10  # Purpose, in util/random.h


class Draws:
    """util/random.h, in the shape of Python's `random`."""

    def __init__(self, purpose, step, first):
        self.key = self.mix(self.mix(self.mix(SEED) + purpose) + step)
        self.drawn = first

    @staticmethod
    def mix(x):
        x %= 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    def bits(self):
        self.drawn += 1
        return self.mix(self.key + self.drawn * 0x9E3779B97F4A7C15)

    def uniform(self, low, high):
        return low + (high - low) * (self.bits() >> 40) / 2**24

    def randint(self, low, high):
        return low + (self.bits() >> 1) % (high - low + 1)


def dumped(data, flags, steps, ranks=1, grey=False):
    out = new_folder()
    norm = [",".join(map(str, values[: 1 if grey else 3])) for values in (MEAN, STD)]
    ours(
        f"--device cpu --no-shuffle --lr 0 --seed {SEED} --mean {norm[0]} --std {norm[1]} {flags} "
        f"--max-steps {steps} --dump-batches {steps} --data_dir {data} --output-dir {out}",
        ranks=ranks,
    )
    return [load_file(out / f"batch-{step}.safetensors") for step in range(steps)]


def normalised(image):
    channels = len(image.getbands())
    return vision.Normalize(MEAN[:channels], STD[:channels])(vision.ToTensor()(image))


def expect_same(own, expected, what):
    assert own.shape == expected.shape, (what, own.shape, expected.shape)
    gap = (own - expected).abs().max().item()
    assert gap <= ROUNDING, (what, gap)


def expect_alike(own, expected, what):
    """By Kolmogorov and Smirnov's test, against samples or a distribution function."""
    p = stats.kstest(own, expected).pvalue
    assert p > LEAST_P, (what, p)


def expect_as_often(hits, tries, probability, what):
    p = stats.binomtest(int(hits), tries, probability).pvalue
    assert p > LEAST_P, (what, hits, tries, p)


def all_kinds(grey=False):
    """Photos of odd sizes, large and tiny, in each way of storing them."""
    kinds = [("png", {}), *[("jpg", {"subsampling": s}) for s in ("4:2:0", "4:2:2", "4:4:4")]]
    kinds += [("jpg", {"progressive": True}), ("jpg", {"restart_marker_blocks": 3})]
    astronaut = photo("astronaut.png")
    images = [photo("camera.png").crop((100, 40, 331, 243))]
    for width, height in [(301, 187), (95, 250), (64, 64), (23, 17), (200, 9)]:
        images.append(astronaut.crop((150, 60, 150 + width, 60 + height)))
    images = [(image.convert("L") if grey else image, *kind) for image in images for kind in kinds]
    data, files, _ = write_classes(images, images[:2], 2)
    if not grey:  # one that Pillow did not write
        files.append(files[-1].with_name("99999.jpg"))
        files[-1].write_bytes((PHOTOS / "rocket.jpg").read_bytes())
    return data, [(file, Image.open(file).convert("L" if grey else "RGB")) for file in files]


def centre_crop():
    count = 0
    for grey in [False, True]:
        data, images = all_kinds(grey)
        for size, part, interpolation, more in [
            ((224, 224), 0.95, "bicubic", ""),
            ((37, 37), 0.875, "bilinear", "--stream"),
            ((32, 32), 1, "bicubic", "--stream"),
            ((33, 58), 0.9, "bicubic", "--stream"),
            ((61, 24), 0.875, "bilinear", ""),
        ]:
            flags = f"--image-size {size[0]}x{size[1]} --crop-pct {part} --batch_size 64 {more}"
            (batch,) = dumped(data, f"{flags} --interpolation {interpolation}", 1, grey=grey)
            transform = timm.data.create_transform(
                (3, *size), crop_pct=part, interpolation=interpolation
            )
            resize, crop = transform.transforms[:2]
            # timm 1.0.27 forgets to pass it on for an input that is not square.
            resize.interpolation = vision.InterpolationMode(interpolation)
            for own, (file, image) in zip(batch["pixel_values"], images, strict=True):
                expect_same(own, normalised(crop(resize(image))), (flags, file))
                count += 1
    print(f"centre crop: {count} images have timm's bytes")


def box_of(image, step, sample, scale=(0.08, 1), ratio=(3 / 4, 4 / 3)):
    with mock.patch.object(transforms, "random", Draws(RESIZED_CROP, step, sample << 32)):
        return transforms.RandomResizedCropAndInterpolation.get_params(image, scale, ratio)


def cropped(image, box, size, interpolation="bilinear"):
    return vision.functional.resized_crop(
        image, *box, size, vision.InterpolationMode(interpolation)
    )


def resized_crop():
    count = 0
    for grey in [False, True]:
        data, images = all_kinds(grey)
        for size, interpolation, scale in [
            ((48, 48), "bicubic", (0.08, 1)),
            ((21, 34), "bilinear", (0.002, 0.2)),
        ]:
            flags = f"--augment rrc,flip --image-size {size[0]}x{size[1]} --batch_size 64 "
            flags += f"--interpolation {interpolation} --scale {scale[0]},{scale[1]}"
            for step, batch in enumerate(dumped(data, flags, 12, grey=grey)):
                pairs = zip(batch["pixel_values"], images, strict=True)
                for i, (own, (file, image)) in enumerate(pairs):
                    box = box_of(image, step, i, scale)
                    expected = cropped(image, box, size, interpolation)
                    if Draws(FLIP, step, 3 * i + 2).randint(0, 1):
                        expected = vision.functional.hflip(expected)
                    expect_same(own, normalised(expected), (flags, step, file, box))
                    count += 1
    print(f"random resized crop: {count} images have Pillow's bytes")


def noise(height, width, count):
    chance = np.random.default_rng(0)
    pixels = chance.integers(0, 256, (count, height, width, 3), np.uint8)
    return [(Image.fromarray(each), "png", {}) for each in pixels]


def box_distribution():
    """In the narrow images, ten tries often fail and the centred box is taken."""
    for height, width in [(45, 60), (14, 100), (100, 14)]:
        images = noise(height, width, 100)
        data, _, _ = write_classes(images, images[:2], 2)
        own = []
        for step, batch in enumerate(
            dumped(data, "--augment rrc --image-size 8 --batch_size 100", 20)
        ):
            for i, (image, _, _) in enumerate(images):
                own.append(box_of(image, step, i))
                expected = normalised(cropped(image, own[-1], (8, 8)))
                expect_same(batch["pixel_values"][i], expected, (height, width, step, i))
        draw = vision.RandomResizedCrop.get_params
        theirs = [draw(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in own]
        for side, name in enumerate(["top", "left", "height", "width"]):
            expect_alike(np.array(own)[:, side], np.array(theirs)[:, side], (height, width, name))
        fallback = draw(image, (2, 2), (3 / 4, 4 / 3))
        counts = [boxes.count(fallback) for boxes in (own, theirs)]
        assert (counts[1] > 200) == (min(height, width) == 14), counts
        assert stats.fisher_exact([counts, [len(own) - n for n in counts]]).pvalue > LEAST_P, counts
        print(
            f"boxes in {height}x{width}: of {len(own)}, ours and torchvision's fall back {counts}"
        )


def jitter():
    count = 0
    for grey, amount in [(False, 0.4), (False, 1.5), (True, 0.4)]:
        data, images = all_kinds(grey)
        transform = vision.ColorJitter(amount, amount, amount)
        flags = f"--augment rrc --image-size 24 --batch_size 64 --color-jitter {amount}"
        orders = set()
        for step, batch in enumerate(dumped(data, flags, 4, grey=grey)):
            for i, (file, image) in enumerate(images):
                draws, order, factors = Draws(JITTER, step, i << 32), [0, 1, 2], [None] * 4
                for last in [2, 1]:
                    other = draws.randint(0, last)
                    order[last], order[other] = order[other], order[last]
                for kind in order:
                    factors[kind] = draws.uniform(*transform.brightness)
                orders.add(tuple(order))
                with mock.patch.object(transform, "get_params", return_value=(order, *factors)):
                    expected = transform(cropped(image, box_of(image, step, i), (24, 24)))
                expect_same(batch["pixel_values"][i], normalised(expected), (flags, step, file))
                count += 1
        assert len(orders) == 6
    print(f"colour jitter: {count} images have torchvision's bytes")


def changed_box(before, after):
    """(top, bottom, left, right), all of which has changed; or None."""
    changed = (before != after).any(0)
    if not changed.any():
        return None
    rows, cols = changed.any(1).nonzero(), changed.any(0).nonzero()
    top, bottom, left, right = map(int, (rows[0], rows[-1] + 1, cols[0], cols[-1] + 1))
    assert changed[top:bottom, left:right].all()
    return top, bottom, left, right


def erasing():
    images = noise(24, 40, 200)
    data, _, _ = write_classes(images, images[:2], 2)
    (plain,) = dumped(data, "--batch_size 200", 1)
    before = plain["pixel_values"].repeat(25, 1, 1, 1)
    own = torch.cat([b["pixel_values"] for b in dumped(data, "--batch_size 200 --reprob 0.6", 25)])
    random.seed(0)
    theirs = random_erasing.RandomErasing(0.6, mode="pixel", device="cpu")(before.clone())

    def measures(erased):
        top, bottom, left, right = np.array([*filter(None, map(changed_box, before, erased))]).T
        rows, cols = bottom - top, right - left
        assert rows.max() == 23 and top.min() == left.min() == 0
        assert bottom.max() == 24 and right.max() == 40
        return {"area": rows * cols, "ratio": rows / cols, "top": top, "left": left}

    expected = measures(theirs)
    for name, values in measures(own).items():
        expect_alike(values, expected[name], name)
    expect_as_often(len(values), len(own), 0.6, "erased")

    erased = own != before
    expect_alike(own[erased].numpy(), stats.norm.cdf, "noise")
    # No value is drawn again for the next step, image, channel, row or column.
    for axis, shift in [(0, 200), (0, 1), (1, 1), (2, 1), (3, 1)]:
        both = erased & erased.roll(shift, axis)
        related = np.corrcoef(own[both], own.roll(shift, axis)[both])[0, 1]
        assert abs(related) < 4 / math.sqrt(both.sum()), (axis, shift, related)
    print(f"erasing: {len(values)} of {len(own)} images, and timm {len(expected['area'])}")


def mix_of(step, mixup_alpha, cutmix_alpha, height, width):
    """DrawMix of ops/augment.h: whether it cuts, lambda, and the box's centre."""
    draws = Draws(MIX, step, 0)
    heads = draws.randint(0, 1) == 0
    cuts = mixup_alpha == 0 or (cutmix_alpha != 0 and heads)
    radius = math.sqrt(
        (1 - draws.uniform(0, 1)) ** (-1 / (cutmix_alpha if cuts else mixup_alpha)) - 1
    )
    own = (1 + math.sin(math.atan(radius * math.cos(draws.uniform(0, 2 * math.pi))))) / 2
    return cuts, own, [draws.randint(0, height - 1), draws.randint(0, width - 1)]


def timms_box(own, centre, shape, found):
    """A side of odd length is whole in timm 1.0.32, and a pixel short in 1.0.27. Either will do."""
    lengths = [int(extent * math.sqrt(1 - own)) for extent in shape[-2:]]
    if found is None and min(lengths) <= 1:
        return [0] * 4
    with mock.patch.object(np.random, "randint", side_effect=centre):
        box = [int(edge) for edge in mixup.rand_bbox(shape, own)]
    for end, length, middle in zip([1, 3], lengths, centre, strict=True):
        if found and found[end] - middle in (length // 2, (length + 1) // 2):
            box[end] = found[end]
    return box


def mixing():
    """An epoch is two batches of 10 and one of 3, after every other augmentation."""
    images = noise(30, 40, 23)
    data, _, _ = write_classes(images, images[:7], 7)
    kinds = set()
    for source in ["--reprob 0.5", "--augment rrc,flip --image-size 20x26 --reprob 0.5"]:
        flags = f"{source} --global-batch-size 10 --label-smoothing 0.1"
        plain = dumped(data, flags, 9)
        assert [len(batch["labels"]) for batch in plain] == [10, 10, 3] * 3
        for alphas, ranks in [((0.8, 0), 1), ((0, 1), 1), ((0.8, 1), 1), ((0.8, 1), 3)]:
            more = (
                f"--mixup {alphas[0]} --cutmix {alphas[1]} --batch_size {10 if ranks == 1 else 2}"
            )
            for step, mixed in enumerate(dumped(data, f"{flags} {more}", 9, ranks)):
                pixels, labels = plain[step]["pixel_values"].clone(), plain[step]["labels"]
                cuts, own, centre = mix_of(step, *alphas, *pixels.shape[2:])
                found = changed_box(pixels[0], mixed["pixel_values"][0]) if cuts else None
                box = timms_box(own, centre, pixels.shape, found)
                mixer = mixup.Mixup()
                with (
                    mock.patch.object(mixer, "_params_per_batch", return_value=(own, cuts)),
                    mock.patch.object(mixup, "rand_bbox", return_value=box),
                ):
                    own = mixer._mix_batch(pixels)  # calling the mixer refuses an odd batch
                what = (flags, more, ranks, step)
                expect_same(mixed["pixel_values"], pixels, what)
                expect_same(mixed["labels"], mixup.mixup_target(labels, 7, own, 0.1), what)
                kinds.add((alphas, cuts))
    assert len(kinds) == 4
    print("mixup and cutmix: timm's pixels and targets in 72 steps")


def mixing_distribution():
    """From the dumps alone: a step mixes a black image of class 0 with a white one of class 1."""
    steps, height, width = 800, 48, 64
    data = new_folder()
    for split, count in [("train", 2 * steps), ("t10k", 2)]:
        labels = np.arange(count, dtype=np.uint8) % 2
        pixels = np.repeat(255 * labels, height * width)
        header = np.array([0x803, count, height, width], ">u4").tobytes()
        (data / f"{split}-images-idx3-ubyte").write_bytes(header + pixels.tobytes())
        header = np.array([0x801, count], ">u4").tobytes()
        (data / f"{split}-labels-idx1-ubyte").write_bytes(header + labels.tobytes())

    def drawn(flags):
        batches = dumped(data, f"--batch_size 2 {flags}", steps, grey=True)
        is_cut = [bool(batch["pixel_values"][0].diff().any()) for batch in batches]
        return np.array([batch["labels"][0, 0] for batch in batches]), np.array(is_cut)

    for alpha in [0.2, 4]:
        own, _ = drawn(f"--mixup {alpha}")
        expect_alike(own, stats.beta(alpha, alpha).cdf, f"--mixup {alpha}")
    own, is_cut = drawn("--mixup 0.8 --cutmix 3")
    expect_as_often(is_cut.sum(), steps, 0.5, "cutmix")
    expect_alike(own[~is_cut], stats.beta(0.8, 0.8).cdf, "mixup beside cutmix")
    np.random.seed(0)
    theirs = [mixup.cutmix_bbox_and_lam((height, width), x)[1] for x in np.random.beta(3, 3, 4000)]
    expect_alike(own[is_cut], theirs, "cutmix")
    print(f"lambda: Beta's distribution, and cutmix in {is_cut.sum()} of {steps} steps")


if __name__ == "__main__":
    torch.set_num_threads(1)
    run_named(globals())
