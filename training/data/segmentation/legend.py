"""What the values in a study's masks mean. That takes all of them: one mask may lack any class."""

import collections
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from training.data.segmentation.description import Description
from training.data.segmentation.masks import COLOUR, WHITE, Mask, spelt
from training.errors import UserError
from training.flags import Ignore
from training.output import console

IGNORED = MAX_CLASSES = 255  # in an array of class numbers, which are bytes


class Contents(NamedTuple):
    """Of one mask."""

    counts: dict[int, int]  # of each code
    colours: dict[int, int] | None  # of each index, if it has a palette

    def coded(self, by_colour: bool) -> collections.Counter[int]:
        counts = collections.Counter[int]()
        for code, count in self.counts.items():
            counts[self.colours[code] if by_colour and self.colours else code] += count
        return counts


@dataclasses.dataclass(frozen=True)
class Legend:
    """Its fields are plain data, which the run stores."""

    codes: list[int]
    """Of each class. The first is the background."""
    names: list[str]
    ignored: int | None = None
    by_colour: bool = False
    """Whether a palette's colours count, rather than its indices."""

    @property
    def indices(self) -> np.ndarray:
        """What a predicted mask holds for each class: the study's own index, or for a colour the class's number."""
        if self.are_colours:
            return np.arange(len(self.codes), dtype=np.uint8)
        return np.array(self.codes, np.uint8 if max(self.codes) < 256 else np.uint16)

    @property
    def are_colours(self) -> bool:
        return max(self.codes) >= COLOUR or _are_shades({*self.codes})

    def require_known(self, path: Path, contents: Contents) -> None:
        if unknown := sorted(contents.coded(self.by_colour).keys() - {*self.codes, self.ignored}):
            known = ", ".join(map(spelt, self.codes[:20]))
            raise UserError(f"{path} holds the value {spelt(unknown[0])}, and the classes have {known}.")

    def numbers(self, mask: Mask) -> np.ndarray:
        """The class of each pixel, or IGNORED."""
        codes = mask.scan.values[..., 0]
        codes = mask.palette[codes] if self.by_colour and mask.palette is not None else codes
        numbers = np.full(codes.shape, IGNORED, np.uint8)
        for number, code in enumerate(self.codes):
            numbers[codes == code] = number
        return numbers


def of(found: Mapping[Path, Contents], description: Description, ignore: Ignore) -> Legend:
    given = ignore if isinstance(ignore, int) else None
    if description.labels:
        if description.ignored is not None and ignore not in (None, description.ignored):
            raise UserError(f"dataset.json says that {description.ignored} is to be ignored. Leave --ignore out.")
        ignored = description.ignored if ignore is None else given
        named = {0: "background"} | {code: name for code, name in sorted(description.labels.items()) if code != ignored}
        if ignore is None and ignored is None and WHITE not in named:
            if len(named) == 2 and all(each.counts.keys() <= {0, WHITE} for each in found.values()):
                named = dict(zip((0, WHITE), named.values(), strict=True))
            else:
                ignored = _white_if_ignored({path: {*each.counts} for path, each in found.items()})
        return _checked(Legend([*named], [*named.values()], ignored))

    by_colour = _goes_by_colour(found)
    each = {path: contents.coded(by_colour) for path, contents in found.items()}
    totals = sum(each.values(), collections.Counter[int]())
    if (coloured := _first_with(each, range(COLOUR, 2 * COLOUR))) and (
        indexed := _first_with({path: own for path, own in each.items() if max(own) < COLOUR}, range(1, 16))
    ):
        raise UserError(f"{coloured} holds colours and {indexed} holds indices. Save all the masks alike.")
    ignored = given if ignore is not None or coloured else _white_if_ignored({p: {*own} for p, own in each.items()})
    codes = sorted(totals.keys() - {ignored})
    background = max(codes, key=totals.__getitem__) if coloured and 0 not in codes else 0
    codes = [background, *(code for code in codes if code != background)]
    names = ["foreground"] if codes == [0, WHITE] else map(spelt, codes[1:])
    return _checked(Legend(codes, ["background", *names], ignored, by_colour))


def _goes_by_colour(found: Mapping[Path, Contents]) -> bool:
    """A program that makes a palette for each file gives one colour many indices."""
    pairs = {pair for contents in found.values() for pair in (contents.colours or {}).items()}
    varies = len({index for index, _ in pairs}) < len(pairs)
    is_black_elsewhere = any(index and not colour for index, colour in pairs) and (0, 0) not in pairs
    has_no_palette = {code for each in found.values() if each.colours is None for code in each.counts}
    is_mixed = any(index != colour and colour and colour in has_no_palette - {WHITE} for index, colour in pairs)
    is_mixed |= WHITE in has_no_palette and has_no_palette <= {0, WHITE} and any(c == WHITE for _, c in pairs)
    if pairs and (varies or is_black_elsewhere or is_mixed):
        console.print(
            "Note: the masks do not share one palette, so their colours are the labels, and not their indices."
        )
        return True
    return False


def _are_shades(codes: set[int]) -> bool:
    """Whether they go from black to white in a few even steps, such as 0 and 255, or 0, 128 and 255."""
    return 1 < len(codes) < 17 and np.allclose(sorted(codes), np.linspace(0, WHITE, len(codes)), atol=1.5)


def _white_if_ignored(each: Mapping[Path, set[int]]) -> int | None:
    codes = {0}.union(*each.values())
    if WHITE not in codes or _are_shades(codes):
        return None
    if all(own <= {0, WHITE} for own in each.values() if WHITE in own):
        other = next(path for path, own in each.items() if own - {0, WHITE})
        raise UserError(
            f"255 marks the foreground in {_first_with(each, range(WHITE, WHITE + 1))}, but {other} has other indices. "
            "Save all the masks alike; or give --ignore 255 to leave it out, or --ignore none if it is another class."
        )
    console.print("Note: 255 stands among other indices in the masks, so it counts for nothing (see --ignore).")
    return WHITE


def _first_with(each: Mapping[Path, set[int] | collections.Counter[int]], wanted: range) -> Path | None:
    return next((path for path, own in each.items() if any(code in wanted for code in own)), None)


def _checked(legend: Legend) -> Legend:
    if len(legend.codes) < 2:
        raise UserError("The masks hold nothing but background, so there is nothing to learn.")
    if len(legend.codes) > MAX_CLASSES:
        raise UserError(
            f"The masks hold {len(legend.codes):,} values, and there may be {MAX_CLASSES} classes. "
            "If they number each object, give all the objects of a class one value."
        )
    if legend.ignored == 0:
        raise UserError("0 is the background, which cannot be ignored. Give unlabelled pixels another value.")
    if min(legend.codes) < 0:
        raise UserError(f"The masks hold {min(legend.codes)}, which is no index. Give it to --ignore, or mend them.")
    return legend
