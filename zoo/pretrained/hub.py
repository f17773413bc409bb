"""A pretrained model's files, from a local folder or from Hugging Face."""

import json
import os
import re
from http import HTTPStatus
from pathlib import Path
from typing import Any

import numpy as np
import safetensors


class RefusedError(ValueError):
    """The hub would not say whether it has a file."""


def file(source: str | os.PathLike[str], name: str) -> Path:
    """The file `name` of a folder or of a repository such as "timm/resnet50.a1_in1k", downloaded once."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        if not (folder / name).is_file():
            raise _missing(folder, name)
        return folder / name
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        raise ValueError(f"weights={str(source)!r} is neither a folder nor a Hugging Face name such as 'owner/model'.")
    import huggingface_hub  # slow to import, and rarely needed

    try:
        return Path(huggingface_hub.hf_hub_download(source, name))
    except Exception as error:  # HTTP, the connection and the cache share no class of error
        _explain(error, source, name)
        cause = str(error).strip().partition("\n")[0][:200]
        raise ValueError(
            f"{source!r} is not a local folder, and its {name} could not be fetched from Hugging Face: {cause} "
            "Check the name and the connection, or give a folder that holds the model's files."
        ) from error


def _explain(error: BaseException, source: str, name: str) -> None:
    """Raise a clearer error for the hub's own refusals."""
    from huggingface_hub import errors

    # With no cached copy to fall back on, the hub's client hides the answer behind an error about the cache.
    answer = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    if isinstance(error, errors.GatedRepoError):
        raise RefusedError(
            f"{source!r} is gated. Accept its terms at Hugging Face, then run `hf auth login` or set HF_TOKEN."
        ) from error
    if getattr(answer, "status_code", None) == HTTPStatus.TOO_MANY_REQUESTS:
        raise RefusedError(
            f"Hugging Face is limiting downloads, so {source!r} was not fetched. Try again in a few minutes, "
            "or raise the limit with `hf auth login`."
        ) from error
    if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
        raise _missing(repr(source), name) from error


def _missing(source: object, name: str) -> ValueError:
    pickled = " PyTorch's .bin files are pickles, which can run code, and are not read. Convert them to safetensors."
    return ValueError(f"{source} has no {name}.{pickled if name.endswith('.safetensors') else ''}")


def has(source: str | os.PathLike[str], name: str) -> bool:
    """Whether an optional file exists. Mirrors report a missing one in many different ways."""
    try:
        return bool(file(source, name))
    except RefusedError:
        raise
    except ValueError:
        return False


def config(source: str | os.PathLike[str], name: str = "config.json") -> dict[str, Any]:
    path = file(source, name)
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is not a JSON object: {error}") from error


def tensors(source: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """The arrays of model.safetensors, by name."""
    path = file(source, "model.safetensors")
    try:
        with safetensors.safe_open(path, "numpy") as stored:
            return {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118 (it is no mapping)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged or incomplete ({error}). Fetch it again.") from error
