"""From run folder format 1 to format 2. No other file knows how the earlier versions read or split data.

Format 1 left settings to defaults that have changed, and at first had no lists of examples. Both are written down.
So is the encoding that it guessed. A run comes here again when the user corrects that.
"""

import contextlib
import dataclasses
import hashlib
import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from training.data.images import cifar, domains, tiff
from training.data.splits import TEST, TRAIN, VALIDATION, Splits
from training.data.tables import workbook
from training.errors import UserError
from training.loop import snapshot
from training.output import cell, console, silenced
from training.recipes.common import study
from training.run import FORMAT, Config, Listed, Run, digest, replacing
from training.settings import Cifar10, CycleGan, Settings, Text

_READY = ".format-2"  # a folder of the new files. Once it has this name they are whole, and only need to be moved.
_ENCODINGS = ("windows-1252", "utf-16le", "utf-16be")  # what was guessed for a table that is not UTF-8


def view(run: Run, given: Mapping[str, Any], needs_split: bool = True) -> Config:
    """The run as if it were in format 2, with the `given` settings of the data to read."""
    if (run.folder / _READY).exists():
        with run.locked():
            _move_in(run)
    if (config := run.config()).format < FORMAT:
        config = _with_settings(config)
        for data in (given, {}) if needs_split else ():  # if that is other data, its own must give the split
            with contextlib.suppress(UserError, OSError):
                config = _with_examples(config, data)
                break
    return dataclasses.replace(config, settings=config.settings.updated(given))


def migrate(run: Run, given: Mapping[str, Any]) -> None:
    """Rewrite the folder, whose lock is held, for a resumption with these settings."""
    if not (run.folder / _READY).exists():
        config = old if (old := run.config()).format == FORMAT else _with_settings(old)
        config.settings.resumed(given)
        about_data = {name: given[name] for name in given if name in ("data", "encoding") or name.endswith("_column")}
        config = _with_examples(config, about_data)
        if turned := [row.source for row in config.examples if row.is_file and _was_misread(Path(row.source))]:
            console.print(f"Note: {len(turned):,} TIFFs may have been misread, such as {turned[0]}. Now none is.")
        shutil.rmtree((new := Run(run.folder / f".partial{_READY}")).folder, ignore_errors=True)
        new.folder.mkdir()
        if old.format < FORMAT:
            console.print(f"Bringing {run.folder} to run format {FORMAT}, with the split and the settings that it had.")
            _copy_history(run, new, "val_" if any(row.split == VALIDATION for row in config.examples) else "test_")
        new.write_config(config)
        new.folder.replace(run.folder / _READY)
    _move_in(run)


def _move_in(run: Run) -> None:
    """config.json goes last, so a folder in which this was cut short is still of format 1, and comes here again."""
    for path in sorted((run.folder / _READY).iterdir(), key=lambda path: path.name == run.config_path.name):
        path.replace(run.folder / path.name)
    (run.folder / _READY).rmdir()


def _copy_history(run: Run, new: Run, prefix: str) -> None:
    """With the held-out metrics under their new names. A damaged snapshot stays as it is."""
    for path in filter(Path.exists, (run.metrics_path, run.best_epoch_path)):
        with replacing(new.folder / path.name) as partial:
            partial.write_bytes(path.read_bytes().replace(b"test_", prefix.encode()))
    for path in (run.snapshot_path, run.previous_snapshot_path):
        if found := snapshot.read(path):
            with replacing(new.folder / path.name) as partial:
                np.savez(partial, *found[1], progress=json.dumps(vars(found[0])).replace('"test_', f'"{prefix}'))


def _with_settings(old: Config) -> Config:
    had = dataclasses.asdict(old.settings)
    resolved = old.resolved | {"replicas": 1 if old.settings.distribute == "none" else None}  # it did not count them
    defaults = {"group_column": "none", "channels": "rgb", "levels": "image"}
    settings = old.settings.updated({name: then for name, then in defaults.items() if had.get(name, "") is None})
    if isinstance(settings, CycleGan):
        resolved["levels"] = dict.fromkeys(domains.DOMAINS)
    elif not isinstance(settings, Text):
        gray = resolved.get("read_channels") == "all" and resolved["channel_count"] == 1  # of a stack, its first page
        resolved |= {"read_channels": [0] if gray else had.get("channels") or "rgb", "norm_momentum": 0.9}
    rows = [row._replace(group=study.hashed(row.group)) for row in old.examples]
    return Config(settings, resolved, rows if {TRAIN} < {row.split for row in rows} else [])


def _with_examples(config: Config, given: Mapping[str, Any]) -> Config:
    """With the split that it had, of the examples as they are read today."""
    settings, found = _read(config.settings.updated(given))
    if (guess := vars(settings).get("encoding")) != given.get("encoding"):
        console.print(f"Note: the run read its table as {guess}. If that is wrong, give --encoding.")
    rows, classes = _read_right(config.examples or _drawn_again(config, settings), found, settings)
    if "held_out_shares" not in config.resolved or isinstance(settings, CycleGan):  # these left a test split unused
        known = {row.sha256 for row in rows}
        unused = [row for row in study.listed(found) if row.split != TRAIN and row.sha256 not in known]
        rows += [row._replace(split=TEST) for row in unused]
    trained = {row.sha256 for row in rows if row.split == TRAIN}
    kept = [row for row in rows if row.split == TRAIN or row.sha256 not in trained]
    _, kept = study.as_listed(found, kept, "examples")
    if len(kept) < len(rows):
        console.print(f"Note: {len(rows) - len(kept):,} held-out examples were trained on, and are no longer scored.")
    resolved = config.resolved | {"data_sha256": digest(kept)}
    if "class_names" in resolved:
        resolved["class_names"] = [classes.get(cell(name), name) for name in resolved["class_names"]]
    if isinstance(weights := vars(settings).get("class_weights"), dict):
        weights = {classes.get(cell(name), name): weight for name, weight in weights.items()}
        settings = settings.updated({"class_weights": weights})
    return Config(settings, resolved, kept)


def _read(settings: Settings) -> tuple[Settings, Splits[Any]]:
    """The data, and the settings with the encoding in which it was read."""
    guesses = _ENCODINGS if vars(settings).get("encoding", "") is None else ()
    faults = []
    for tried in (settings, *(settings.updated({"encoding": guess}) for guess in guesses)):
        try:
            with silenced():
                return tried, study.load(tried)
        except UserError as error:
            faults.append(error)
    raise faults[0]


def _drawn_again(config: Config, settings: Settings) -> list[Listed]:
    """A run without lists has a digest of its split. It may not have known some of the data's own splits for such."""
    for unknown in ({}, {"split_column": "none"}):
        then = {name: value for name, value in {"encoding": None, **unknown}.items() if hasattr(settings, name)}
        _, found = _read(settings.updated(then))
        for seen in (found, dataclasses.replace(found, test=[]), Splits(found.train, [], [])):
            usual = None if seen.held_out else vars(settings).get("validation"), None
            validation, test = config.resolved.get("held_out_shares", usual)
            with contextlib.suppress(UserError):  # other data may be too small to split
                data = seen.drawn(validation, test, settings.seed, "examples")
                if _old_digest(data, found, config) == config.resolved["data_sha256"]:
                    return study.listed(data)
    raise UserError(
        f"{settings.data} is not the data that the run was started on, or the run took its folders for other classes. "
        "Give --data the original, or start a new run."
    )


def _old_digest(data: Splits[Any], found: Splits[Any], config: Config) -> str:
    if isinstance(settings := config.settings, Cifar10):
        arrays = (array for part in (found.train, found.test) for array in cifar.stacked(part))
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
    parts = [data.train, data.held_out, *[data.test] * bool(data.validation and data.test)]
    is_text = isinstance(settings, Text)
    keys = [[(each.texts, each.label) if is_text else (each.label, each.sha256) for each in part] for part in parts]
    return hashlib.sha256(ascii(keys).encode()).hexdigest()


def _read_right(rows: list[Listed], found: Splits[Any], settings: Settings) -> tuple[list[Listed], dict[str, str]]:
    """The rows with today's labels and hashes, and today's name of each class.

    An accent in a guessed encoding, or an escape in a workbook, was misread. Such a row is known by its place.
    """
    path, present = Path(settings.data or ""), {*map(study.key, found.everything)}
    if not (vars(settings).get("encoding") or (path.is_file() and workbook.is_one(path))):
        return list(rows), {}
    today = {
        row.sha256 if row.is_file else Path(row.source).name: each
        for row, each in zip(study.listed(found), found.everything, strict=True)
        if re.search("[^ -~]|(?i:x0)", "".join([each.label, *getattr(each, "texts", ())]))
    }
    right, classes, labels = [], {}, {(row.label, row.label) for row in rows if row.key in present}
    for row in rows:
        if row.key not in present and (each := today.get(row.sha256 if row.is_file else Path(row.source).name)):
            classes[row.label] = each.label
            labels.add((row.label, cell(each.label)))
            row = row._replace(label=cell(each.label), sha256=each.sha256)
        right.append(row)
    if any(len({*side}) < len(labels) for side in zip(*labels, strict=True)):  # the rows have been moved or relabelled
        return list(rows), {}
    if count := sum(old != new for old, new in zip(rows, right, strict=True)):
        console.print(f"Note: {count:,} rows of {path} were misread. The run goes on with the right reading.")
    return right, classes


def _was_misread(path: Path) -> bool:
    """Whether it is a TIFF which is on its side, has an unusual extra sample, is one of a set, or is stored by rows."""
    with contextlib.suppress(Exception), tifffile.TiffFile(path) as file:  # a damaged file is named later
        is_ome, picture = file.is_ome, tiff.Picture(file)
        is_turned = picture.page.tags.valueof("Orientation", 1) > 4 and picture.suits_pillow
        has_filler = len(picture.page.extrasamples) == 1 and picture.page.extrasamples[0] not in (1, 2)
        return is_turned or has_filler or is_ome != file.is_ome or picture.is_by_rows
    return False
