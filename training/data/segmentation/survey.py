"""A pass over every case before training: to name each fault, and to measure what the recipe's choices rest on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from training.data.images import inspection
from training.data.segmentation import masks, scans
from training.data.segmentation.cases import Case
from training.data.segmentation.legend import Contents, Legend
from training.errors import UserError, listed
from training.flags import Channels
from training.output import console

_SAMPLE = 2000  # pixels of each case, which stand for its intensities


class Look(NamedTuple):
    size: tuple[int, ...]
    spacing: list[float] | None
    contents: Contents
    is_8_bit: bool
    values: np.ndarray  # (count, channels), from anywhere
    marked: np.ndarray  # likewise, from where the mask is not 0
    is_turned: bool  # whether the mask is stored in another orientation


def look_at(cases: Sequence[Case], axes: int, channels: Channels, trusts_values: bool) -> dict[Case, Look]:
    """With `trusts_values`, the classes are known, and `require_known` will find any smeared value."""

    def look(case: Case) -> Look | str:
        try:
            return _look(case, axes, channels, trusts_values)
        except UserError as error:
            return str(error)

    results = inspection.for_each(look, cases, "checking")
    _refuse([result for result in results if isinstance(result, str)], len(cases))
    found: dict[Case, Look] = dict(zip(cases, results, strict=True))
    if len(counts := {look.values.shape[-1]: case.path for case, look in found.items()}) > 1:
        kinds = " and ".join(f"{path} has {count}" for count, path in sorted(counts.items()))
        raise UserError(f"The images differ in their channels: {kinds}. Give --channels those that all have.")
    if len(known := {look.spacing is not None: case.path for case, look in found.items()}) > 1:
        raise UserError(f"{known[True]} says how large its voxels are, and {known[False]} does not. Save them alike.")
    if turned := [case.mask for case, look in found.items() if look.is_turned]:
        console.print(
            f"Note: {len(turned):,} of the masks are stored in another orientation than their images, such as "
            f"{turned[0]}. Each file is turned as its header says. Check in a viewer that they then lie on each other."
        )
    return found


def require_known(found: dict[Case, Look], legend: Legend) -> None:
    faults = []
    for case, look in found.items():
        try:
            legend.require_known(case.mask, look.contents)
        except UserError as error:
            faults.append(str(error))
    _refuse(faults, len(found))


def _refuse(faults: list[str], count: int) -> None:
    if faults:
        raise UserError(f"{len(faults):,} of the {count:,} cases cannot be used:{listed(faults, most=100)}")


def _look(case: Case, axes: int, channels: Channels, trusts_values: bool) -> Look:
    scan, mask = scans.read(case.images, axes, channels), masks.read(case.mask, axes)
    scans.require_one_grid(case.path, scan, case.mask, mask.scan)
    codes = mask.scan.values[..., 0]
    found, counts = np.unique(codes, return_counts=True)
    if not trusts_values and masks.is_smeared(codes, found):
        raise UserError(
            f"{case.mask} has {len(found):,} values, smeared along its edges as by a JPEG or a smooth resize. "
            "Save the original mask again as PNG, and resize it only by the nearest pixel."
        )
    colours = None if mask.palette is None else {index: int(mask.palette[index]) for index in found.tolist()}
    contents = Contents(dict(zip(found.tolist(), counts.tolist(), strict=True)), colours)
    values, marked = _sample(scan.values.reshape(codes.size, -1)), _sample(scan.values[codes != 0])
    is_turned = scan.stored_as != mask.scan.stored_as
    return Look(codes.shape, scan.spacing, contents, scan.values.dtype == np.uint8, values, marked, is_turned)


def _sample(rows: np.ndarray) -> np.ndarray:
    return rows[np.random.default_rng(0).integers(len(rows), size=_SAMPLE if len(rows) else 0)].astype(np.float32)
