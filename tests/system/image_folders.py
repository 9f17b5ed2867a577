"""Writes data as people's tools do, and what torchvision makes of it, for formats_test.cpp."""

import io
import shutil
import struct
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

HEIGHT, WIDTH = 13, 19
RANDOM = np.random.default_rng(0)


def noise(*shape, below=256, dtype=np.uint8):
    return RANDOM.integers(0, below, shape).astype(dtype)


def saved(mode, kind, turn=1, **options):
    size = (WIDTH, HEIGHT) if turn > 4 else (HEIGHT, WIDTH)
    if mode in ("CMYK", "RGBA", "LA"):
        image = Image.frombytes(mode, size[::-1], noise(*size, len(mode)).tobytes())
    else:
        image = Image.fromarray(noise(*size, 3))
        image = (image.convert("L") if mode in ("I", "I;16", "F") else image).convert(mode)
    if turn != 1:
        options["exif"] = Image.Exif()
        options["exif"][0x112] = turn
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def bmp(bits, pixels, compression=0, extra=b"", height=HEIGHT):
    header = struct.pack("<IiiHHI20x", 40, WIDTH, height, 1, bits, compression) + extra
    return b"BM" + struct.pack("<I4xI", 0, 14 + len(header)) + header + pixels


def bmps():
    """The kinds that Pillow reads but does not write."""
    rows = noise(HEIGHT * WIDTH * 4).tobytes()
    yield bmp(4, rows, extra=noise(64).tobytes())
    yield bmp(16, rows)
    yield bmp(16, rows, 3, struct.pack("<3I", 0xF800, 0x7E0, 0x1F))
    yield bmp(24, rows, height=-HEIGHT)
    yield bmp(32, rows, 3, struct.pack("<3I", 0xFF000000, 0xFF0000, 0xFF00))
    yield bmp(8, b"\x10\x07\0\3abc\0\0\0" * HEIGHT + b"\0\1", 1, noise(1024).tobytes())
    yield bmp(4, b"\x0f\x27\0\4ab\0\0" * HEIGHT + b"\0\1", 2, noise(64).tobytes())
    yield b"BM" + struct.pack("<I4xIIHHHH", 0, 26, 12, WIDTH, HEIGHT, 1, 24) + rows


def netpbms():
    for kind, white, channels in [(1, 1, 1), (2, 15, 1), (3, 255, 3), (5, 100, 1), (6, 1000, 3)]:
        values = noise(HEIGHT * WIDTH * channels, below=white + 1, dtype=">u2")
        header = f"P{kind}\n# a comment\n{WIDTH} {HEIGHT}\n" + (f"{white}\n" if kind > 1 else "")
        binary = (values if white > 255 else values.astype(np.uint8)).tobytes()
        yield header.encode() + (" ".join(map(str, values)).encode() if kind < 4 else binary)


def with_late_exif():
    jpeg = saved("RGB", "jpeg", 6)
    xmp = b"http://ns.adobe.com/xap/1.0/\0<x/>"
    yield jpeg[:2] + b"\xff\xe1" + struct.pack(">H", len(xmp) + 2) + xmp + jpeg[2:]
    png = saved("RGB", "png", 8)
    start, end = png.index(b"eXIf") - 4, png.index(b"IDAT") - 4
    yield png[:start] + png[end:-12] + png[start:end] + png[-12:]


def files():
    modes = {
        "bmp": "1 L P RGB RGBA",
        "ppm": "1 L RGB",
        "tiff": "1 L LA P RGB RGBA CMYK I I;16 F",
        "webp": "RGB RGBA",
        "png": "1 L LA P RGB RGBA I;16",
        "jpeg": "L RGB CMYK",
        "gif": "L P",
    }
    for kind, names in modes.items():
        for mode in names.split():
            yield "jpg" if kind == "gif" else kind, saved(mode, kind)
    for packing in ["tiff_lzw", "tiff_adobe_deflate", "packbits", "jpeg"]:
        yield "TIF", saved("RGB", "tiff", compression=packing)
    yield "tif", saved("1", "tiff", compression="group4")
    yield "tif", saved("RGB", "tiff", 6, compression="tiff_lzw")
    yield "tif", saved("P", "tiff", 3)
    yield "webp", saved("RGB", "webp", 6, lossless=True)
    yield "webp", saved("RGB", "webp", save_all=True, append_images=[Image.new("L", (19, 13))])
    yield "png", saved("P", "gif", transparency=15)
    yield "png", saved("RGB", "png")[:-12]
    yield "jpg", saved("RGB", "jpeg", progressive=True)
    ink = saved("CMYK", "jpeg")
    transform = ink.index(b"Adobe") + 11
    yield "jpg", ink[:transform] + b"\2" + ink[transform + 1 :]  # YCCK
    yield from (("bmp", file) for file in bmps())
    yield from (("pgm", file) for file in netpbms())
    yield from (("jpg", file) for file in with_late_exif())


def upright_on_white(path):
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def folders():
    from torchvision.datasets import ImageFolder

    places = ["{}", "a/b/c/d/e/{}", ".{}", ".hidden/{}"]
    for i, (suffix, content) in enumerate(files()):
        path = Path(f"images/train/{i}") / places[i % 4].format(f"é.{suffix}")
        path.parent.mkdir(parents=True)
        path.write_bytes(content)
        path.with_suffix(".gif").write_bytes(content)
    Path("images/test").mkdir()
    shutil.copytree("images/train/0", "images/test/0")
    for kind in ["zip", "tar", "gztar", "xztar"]:
        shutil.make_archive("images", kind, base_dir="images")
    data = ImageFolder("images/train", loader=upright_on_white)
    samples = sorted(data, key=lambda sample: int(data.classes[sample[1]]))
    images, labels = np.stack([image for image, _ in samples]), [label for _, label in samples]
    np.savez("torchvision", x_train=images, y_train=labels, x_test=images, y_test=labels)


def arrays():
    images, labels = noise(6, 4, 5, 3), np.arange(6)
    Path("images").write_bytes(struct.pack(">5I", 0x804, *images.shape) + images.tobytes())
    Path("labels").write_bytes(struct.pack(">2I", 0x801, 6) + bytes(range(6)))
    np.savez("keras", x_train=images, y_train=labels, x_test=images, y_test=labels)
    Path("medmnist").mkdir()
    parts = {"images": images, "labels": labels[:, None].astype(np.uint8)}
    splits = {f"{s}_{role}": a for s in ["train", "val", "test"] for role, a in parts.items()}
    np.savez_compressed("medmnist/bloodmnist", **splits)
    Path("loose").mkdir()
    np.save("loose/X_train", np.asfortranarray(images.transpose(0, 3, 1, 2)))
    np.save("loose/y_train", labels.astype(">i2"))
    np.save("loose/X_test", (images / 255).astype(np.float16))
    np.save("loose/y_test", labels.astype(float))
    np.savez("objects", images=images, labels=np.array(list("abcdef"), object))


{"folders": folders, "arrays": arrays}[sys.argv[1]]()
