"""`--augment` for segmentation. One map moves the image and its mask, so that they cannot come apart."""

import itertools
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from training.data.segmentation.legend import IGNORED
from training.recipes.segmentation.preparation import placed

USUAL = ["crop", "colour"]  # a mirror would turn a left kidney into a right one
SHIFT, ZOOM, TILT = 1 / 16, 1.15, np.radians(12)  # the most, each way. The shift is a share of the side
CHANCE = 0.4  # of each change that blurs or distorts, so that the model also sees the cases as they are
GAIN, OFFSET, GAMMA = 1.2, 0.15, 1.4

_ALIKE = 2  # an axis whose spacing is more times another's is not turned into it


def augmented(
    inputs: np.ndarray,
    labels: np.ndarray,
    shape: Sequence[int],
    spacing: Sequence[float],
    kinds: Sequence[str],
    random: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """A normalised case with its random changes, padded to `shape`."""
    if "colour" in kinds:
        inputs = _recoloured(inputs, random)
    if "flip" in kinds:
        axes = tuple(np.flatnonzero(random.random(labels.ndim) < 0.5).tolist())
        inputs, labels = np.flip(inputs, axes), np.flip(labels, axes)
    size, spare = np.array(labels.shape), np.subtract(shape, labels.shape)
    distorts = "crop" in kinds and random.random() < CHANCE
    if not (distorts or "turn" in kinds):
        return placed(inputs, labels, shape, random.integers(spare + 1) if "crop" in kinds else spare // 2)
    matrix = _rotation(size, np.array(spacing), np.pi if "turn" in kinds else TILT, random)
    centre = (size - 1) / 2
    if distorts:  # a single slice stays where it is
        matrix *= np.where(size > 1, ZOOM ** random.uniform(-1, 1), 1)
        centre += random.uniform(-SHIFT, SHIFT, len(size)) * (size - 1)
    else:  # so that an axis which is not turned keeps its slices
        centre += spare % 2 / 2
    moved = {"matrix": matrix, "offset": centre - matrix @ (np.array(shape) - 1) / 2, "output_shape": tuple(shape)}
    labels = ndimage.affine_transform(labels, **moved, order=0, mode="grid-constant", cval=IGNORED)
    channels = [
        ndimage.affine_transform(own, **moved, order=1, mode="grid-constant") for own in np.moveaxis(inputs, -1, 0)
    ]
    return np.stack(channels, axis=-1), labels


def _rotation(size: np.ndarray, spacing: np.ndarray, most: float, random: np.random.Generator) -> np.ndarray:
    """It is rigid in millimetres, whatever the shape of a voxel."""
    result = np.eye(len(size))
    for plane in map(list, itertools.combinations(range(len(size)), 2)):
        if spacing[plane].max() <= _ALIKE * spacing[plane].min() and size[plane].min() > 1:
            angle, turn = random.uniform(-most, most), np.eye(len(size))
            turn[np.ix_(plane, plane)] = [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
            result = result @ turn
    return result * spacing / spacing[:, None]


def _recoloured(inputs: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """All channels change alike, because a hue may be what tells two classes apart."""
    if random.random() < CHANCE and (span := np.ptp(inputs)):
        bent = ((inputs - inputs.min()) / span) ** GAMMA ** random.uniform(-1, 1)
        inputs = (bent - bent.mean()) * (inputs.std() / bent.std()) + inputs.mean()
    return inputs * GAIN ** random.uniform(-1, 1) + random.uniform(-OFFSET, OFFSET)
