"""A history of generated images (Shrivastava et al. 2017, arXiv:1612.07828), held in host memory."""

import numpy as np


class ImagePool:
    """Once it is full, each new image has an even chance of trading places with an old one.

    What it does depends on `seed`, on how many images it has `seen`, and on its `images`.

    >>> ImagePool(size=2, seed=0).exchange(np.array([1.0, 2.0])).tolist()
    [1.0, 2.0]
    """

    def __init__(self, size: int, seed: int) -> None:
        self.size, self.seed, self.seen = size, seed, 0
        self.images: list[np.ndarray] = []

    def exchange(self, batch: np.ndarray) -> np.ndarray:
        """The batch to show to a discriminator."""
        shown = np.array(batch)
        for row, image in enumerate(batch if self.size else ()):
            random = np.random.default_rng([self.seed, self.seen])
            self.seen += 1
            if len(self.images) < self.size:
                self.images.append(image.copy())
            elif random.random() < 0.5:
                place = random.integers(self.size)
                old, self.images[place] = self.images[place], image.copy()
                if old.shape == image.shape:  # one of another size cannot join this batch
                    shown[row] = old
        return shown
