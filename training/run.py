"""The run folder: its files, its config.json, and who may write to it."""

import contextlib
import csv
import dataclasses
import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from training.errors import UserError, WriteError
from training.output import print_csv
from training.settings import Settings, settings_for

FORMAT = 2


class Listed(NamedTuple):
    """A row of trained_on.csv or held_out.csv. Run folders get shared, so it has none of the example's own text."""

    source: str
    label: str  # as `output.cell` writes it
    split: str
    group: str  # a hash
    sha256: str
    is_file: bool

    @property
    def key(self) -> tuple[str, str]:
        return self.label, self.sha256


def digest(rows: Sequence[Listed]) -> str:
    """Identifies the examples, their labels, their order and their split, wherever they lie."""
    return hashlib.sha256(ascii([(row.split, *row.key) for row in rows]).encode()).hexdigest()


@dataclasses.dataclass(frozen=True)
class Config:
    settings: Settings
    resolved: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What the recipe worked out when the run began, such as the batch size and the class names."""
    examples: list[Listed] = dataclasses.field(default_factory=list, repr=False)
    """Those for training, then for validation, then for testing. Empty if their files are missing or damaged."""
    format: int = FORMAT

    def stored(self) -> dict[str, Any]:
        settings = dataclasses.asdict(self.settings)
        return {"format": self.format, "recipe": self.settings.recipe, "settings": settings, "resolved": self.resolved}

    @classmethod
    def of(cls, stored: dict[str, Any], examples: Sequence[Sequence[Any]]) -> "Config":
        settings = settings_for(stored["recipe"], stored["settings"])
        return cls(settings, dict(stored["resolved"]), [Listed(*row) for row in examples], stored["format"])


class Run:
    """A run folder, which need not exist yet. `metrics()` and `steps()` return the rows of its two tables."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        self.config_path = self.folder / "config.json"
        self.metrics_path = self.folder / "metrics.csv"
        self.steps_path = self.folder / "steps.csv"
        self.curves_path = self.folder / "curves.png"
        self.model_path = self.folder / "model.keras"
        self.best_path = self.folder / "best.keras"
        self.previous_best_path = self.folder / "best.previous.keras"
        self.best_epoch_path = self.folder / "best.json"
        self.held_out_path = self.folder / "held_out.csv"
        self.trained_on_path = self.folder / "trained_on.csv"
        self.samples_folder = self.folder / "samples"
        self.snapshot_path = self.folder / "snapshot.npz"
        self.previous_snapshot_path = self.folder / "snapshot.previous.npz"

    def has_snapshot(self) -> bool:
        return self.snapshot_path.exists() or self.previous_snapshot_path.exists()

    def metrics(self) -> list[dict[str, float]]:
        """A row for each epoch."""
        return _read_table(self.metrics_path)

    def steps(self) -> list[dict[str, float]]:
        """A row for each step."""
        return _read_table(self.steps_path)

    def best(self) -> dict[str, float] | None:
        """The metrics of the epoch in best.keras, if the validation split has chosen one."""
        try:
            return json.loads(self.best_epoch_path.read_bytes()) if self.best_epoch_path.exists() else None
        except ValueError as error:
            raise UserError(f"{self.best_epoch_path} is damaged. `zoo train --resume` writes it again.") from error

    def config(self) -> Config:
        if not self.config_path.is_file():
            raise UserError(f"{self.folder} is not a run: it has no config.json. Name the --out of a `zoo train`.")
        try:
            stored = json.loads(self.config_path.read_bytes())
            if stored["format"] > FORMAT:
                raise UserError(
                    f"{self.folder} is in run format {stored['format']}, and this version reads up to {FORMAT}. "
                    "Upgrade recompute-zoo."
                )
            rows = [*_read_list(self.trained_on_path), *_read_list(self.held_out_path)]
            is_whole = stored["format"] < FORMAT or digest(rows) == stored["resolved"].get("data_sha256")
            return Config.of(stored, rows if is_whole else [])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f"{self.config_path} is damaged, or was not written by `zoo train` ({error!r}). "
                "Restore it, or use another folder."
            ) from error

    def write_config(self, config: Config) -> None:
        for target, is_trained in ((self.trained_on_path, True), (self.held_out_path, False)):
            if rows := [row for row in config.examples if (row.split == "train") == is_trained]:
                headings = ["path" if rows[0].is_file else "source", "label", "split", "group", "sha256"]
                write_csv([dict(zip(headings, row, strict=False)) for row in rows], target)
        with replacing(self.config_path) as path:
            path.write_text(json.dumps(config.stored(), indent=2) + "\n")

    def require_vacant(self) -> None:
        """Refuse a folder in which a new run would overwrite anything of value."""
        if self.has_snapshot():
            raise UserError(f"{self.folder} already holds a run. Go on with --resume, or choose another --out.")
        outputs = [self.model_path, self.best_path, self.metrics_path, self.curves_path, self.samples_folder]
        if self.config_path.exists():
            self.config()  # refuses another program's config.json; a run with no snapshot may be replaced
        else:
            outputs += [self.steps_path, self.folder / "tokenizer.json"]
            outputs += [self.best_epoch_path, self.held_out_path, self.trained_on_path]
        for path in outputs:
            if path.exists():
                raise UserError(f"A new run would overwrite {path}. Choose another --out.")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Be the folder's only writer. The system drops the lock when its process dies."""
        if self.folder.is_file():
            raise UserError(f"{self.folder} is a file. Give --out a folder.")
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.folder / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"Another process is training in {self.folder}. Stop it, or use another --out.") from None
        with lock:
            yield


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the file in a failure. The system's own error for a full disk does not."""
    try:
        yield
    except OSError as error:
        raise WriteError(f"Cannot write {path}: {os.strerror(error.errno) if error.errno else error}.") from error


@contextlib.contextmanager
def replacing(path: Path, keep_as: Path | None = None) -> Iterator[Path]:
    """Yield a path to write, which then becomes `path` at once: a crash leaves the old file or the new one.

    With `keep_as`, the old file moves there once the new one is whole.
    """
    partial = path.with_name(f".partial-{path.name}")  # keeps the suffix, by which writers choose a format
    try:
        with writing(path):
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            if keep_as is not None and path.exists():
                path.replace(keep_as)
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_csv(rows: Sequence[Mapping[str, Any]], path: Path, encoding: str = "utf-8-sig") -> None:
    """By default with the byte-order mark by which Excel knows UTF-8."""
    with replacing(path) as new, new.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
        print_csv(rows, file)


def _read_list(path: Path) -> list[Listed]:
    with (
        contextlib.suppress(FileNotFoundError, KeyError, csv.Error),
        path.open(encoding="utf-8-sig", errors="replace", newline="") as file,
    ):
        rows = [{"source": row.get("path"), **row} for row in csv.DictReader(file, restval="")]
        return [Listed._make([*(row[name] for name in Listed._fields[:-1]), "path" in row]) for row in rows]
    return []


def _read_table(path: Path) -> list[dict[str, float]]:
    with path.open(newline="") as file:
        return [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]
