"""make_photos.py FOLDER COUNT: class folders of JPEGs like ImageNet's, 500x375 and 110 KB."""

import sys
from pathlib import Path

import numpy as np
from matplotlib.cbook import get_sample_data
from PIL import Image

photo = Image.open(str(get_sample_data("grace_hopper.jpg", asfileobj=False)))
random = np.random.default_rng(0)
images = int(sys.argv[2])
for split, count in {"train": images, "val": min(images, 10)}.items():
    for i in range(count):
        left, top = random.integers(0, 100, 2).tolist()
        size = (500, 375) if i % 3 else (375, 500)
        part = np.asarray(photo.crop((left, top, left + 400, top + 450)).resize(size))
        # Decoding costs by the byte, and this grain brings a file to ImageNet's mean size.
        pixels = (part + random.normal(0, 9, (*part.shape[:2], 1))).clip(0, 255).astype(np.uint8)
        folder = Path(sys.argv[1], split, str(i % 10))
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{i}.JPEG", quality=95)
