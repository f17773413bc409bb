"""dataset.json, as the Medical Segmentation Decathlon and nnU-Net write it."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from training.data.tables import text_file
from training.errors import UserError

NAME = "dataset.json"


@dataclasses.dataclass(frozen=True)
class Description:
    labels: dict[int, str] = dataclasses.field(default_factory=dict)
    ignored: int | None = None
    channels: list[str] = dataclasses.field(default_factory=list)
    """Such as CT or T2."""
    has_channel_files: bool = False
    """Whether each channel has a file, as CASE_0000.nii.gz."""
    listed: list[tuple[list[str], str]] = dataclasses.field(default_factory=list)
    """The images and the mask of each case. Without them, the folders hold the cases."""


def of(folder: Path) -> Description:
    """An empty one if the folder has no such file."""
    if not (path := folder / NAME).is_file():
        return Description()
    try:
        return _parsed(json.loads(text_file.read(path)), path)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{path} is neither the Decathlon's nor nnU-Net's: {cause}. Mend it, or remove it.") from error


def _parsed(stored: dict[str, Any], path: Path) -> Description:
    pairs = stored["labels"].items()
    if not all(key.isdecimal() and isinstance(value, str) for key, value in pairs):  # nnU-Net's go from name to index
        if regions := [name for name, value in pairs if isinstance(value, list) and len(value) != 1]:
            raise UserError(
                f"{path} makes {regions[0]!r} a region of several labels, and here each voxel has one class. "
                "Give each label a name of its own."
            )
        pairs = [(value[0] if isinstance(value, list) else value, name) for name, value in pairs]
    labels = {int(index): name for index, name in pairs}
    if len({*labels.values()}) < len(pairs):
        raise ValueError("two labels have one index, or one name")
    ignored = next((index for index, name in labels.items() if name == "ignore"), None)
    channels = stored.get("channel_names") or stored.get("modality") or {}
    channels = [channels[key] for key in sorted(channels, key=int)] if isinstance(channels, dict) else channels
    cases = [*stored.get("training", ()), *stored.get("dataset", {}).values()]
    listed = [([*map(str, case.get("images") or [case["image"]])], str(case["label"])) for case in cases]
    has_channel_files = "channel_names" in stored or "file_ending" in stored
    if listed and not (path.parent / listed[0][0][0]).exists() and any(path.parent.glob("imagesTr/*_0000.*")):
        has_channel_files, listed = True, []  # the first nnU-Net lists its cases without the numbers of their channels
    names = [channels] if isinstance(channels, str) else [*map(str, channels)]
    return Description(labels, ignored, names, has_channel_files, listed)
