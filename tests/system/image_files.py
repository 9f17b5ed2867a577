"""Makes image files with Pillow, as people's tools would, for outside_test.cpp."""

import struct
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps, PngImagePlugin

# The strokes of each digit, in a box of 60 by 100.
DIGITS = [
    [(30, 0), (8, 15), (0, 50), (8, 88), (30, 100), (52, 85), (60, 48), (52, 12), (30, 0)],
    [(36, 0), (26, 100)],
    [(4, 18), (28, 0), (52, 14), (50, 42), (4, 96), (30, 92), (68, 98)],
    [(4, 8), (32, 0), (54, 18), (24, 46), (56, 66), (46, 94), (20, 100), (0, 88)],
    [(12, 0), (0, 56), (60, 52), (48, 52), (52, 4), (46, 100)],
    [(60, 0), (14, 4), (8, 44), (40, 42), (56, 66), (42, 96), (18, 100), (0, 88)],
    [(46, 0), (16, 26), (2, 66), (16, 98), (46, 94), (56, 68), (34, 54), (6, 72)],
    [(0, 4), (60, 0), (22, 100)],
    [(52, 10), (30, 0), (6, 20), (52, 72), (30, 100), (4, 78), (52, 22), (52, 10)],
    [(54, 14), (32, 0), (4, 20), (14, 46), (52, 34), (54, 14), (44, 100)],
]


def drawings():
    """Each digit with a thin pen off centre, with a marker on a transparent canvas, and as a photo
    that was taken sideways."""
    for digit, strokes in enumerate(DIGITS):
        for kind, paper, width in [("pen", "white", 4), ("canvas", 0, 24), ("photo", "#d8d4c8", 9)]:
            image = Image.new("RGBA", (640, 480), paper)
            line = [(90 + 2.5 * x, 60 + 2.5 * y) for x, y in strokes]
            ImageDraw.Draw(image).line(line, "#102060", width, "curve")
            if kind != "photo":
                image.save(f"{digit}-{kind}.png")
                continue
            exif = Image.Exif()
            exif[0x112] = 6
            image.convert("RGB").rotate(90, expand=True).save(f"{digit}-{kind}.jpg", exif=exif)


def twins():
    """Folders of files of many kinds, and as IDX what Pillow makes of them at 9x11."""
    random = np.random.default_rng(0)
    pixels = b""
    kinds = [("RGB", "jpg", turn) for turn in range(1, 9)]
    kinds += [(mode, "png", 1) for mode in ["RGB", "L", "P", "1", "I;16"]]
    kinds += [("L", "jpeg", 1), ("RGB", "png", 6)]
    for label, (mode, suffix, turn) in enumerate(kinds):
        shape = (5 + 7 * label, 40 - label, 3)
        image = Image.fromarray(random.integers(0, 256, shape, np.uint8))
        image = (image.convert("L") if mode == "I;16" else image).convert(mode)
        exif = Image.Exif()
        exif[0x112] = turn
        file = Path(f"folders/train/{label}/image.{suffix}")
        file.parent.mkdir(parents=True)
        linear = PngImagePlugin.PngInfo()
        linear.add(b"gAMA", struct.pack(">I", 100000))
        image.save(file, exif=exif, pnginfo=linear)
        upright = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
        pixels += upright.resize((11, 9), Image.BILINEAR).tobytes()
    Path("folders/test").symlink_to("train")
    Path("images").write_bytes(struct.pack(">5I", 0x804, len(kinds), 9, 11, 3) + pixels)
    Path("labels").write_bytes(struct.pack(">2I", 0x801, len(kinds)) + bytes(range(len(kinds))))


{"drawings": drawings, "twins": twins}[sys.argv[1]]()
