"""Small made-up studies to segment."""

import numpy as np
from PIL import Image, ImageDraw

PAINTS = {1: (220, 40, 40), 2: (40, 60, 220)}


def picture(seed, sides=(40, 64)):
    """Red discs and blue squares on a noisy ground, and their mask of indices."""
    random = np.random.default_rng(seed)
    height, width = random.integers(*sides, 2).tolist()
    mask = Image.new("L", (width, height))
    draw = ImageDraw.Draw(mask)
    for index, shape in ((1, draw.ellipse), (2, draw.rectangle)):
        side = int(random.integers(sides[0] // 5, sides[0] // 2))
        left, top = (int(random.integers(length - side)) for length in (width, height))
        if seed % 6 != index:  # some pictures lack a class
            shape([left, top, left + side, top + side], fill=index)
    mask = np.array(mask)
    image = np.array([random.integers(70, 150, 3), *PAINTS.values()])[mask] + random.normal(0, 12, (height, width, 3))
    return image.clip(0, 255).astype(np.uint8), mask


def save(array, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path)


def write_pictures(folder, count, **options):
    for seed in range(count):
        for part, array in zip(("images", "masks"), picture(seed, **options), strict=True):
            save(array, folder / part / f"{seed:02}.png")
    return folder
