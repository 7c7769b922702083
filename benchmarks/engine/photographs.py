"""Makes JPEG files with a photograph's size and about its amount of detail. An encoder's time depends only on size."""

import io

import numpy as np
from PIL import Image

SIZE = (4032, 3024)  # a phone's 12 megapixels


def photograph(seed, size=SIZE):
    random = np.random.default_rng(seed)
    coarse = random.integers(0, 256, (size[1] // 12, size[0] // 12, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC).save(file, "JPEG", quality=90)
    return file.getvalue()
