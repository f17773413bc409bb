"""A pretrained model's files, from a local folder or from Hugging Face."""

import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors


def file(source: str | os.PathLike[str], name: str) -> Path:
    """The file `name` of a folder or of a repository such as "timm/resnet50.a1_in1k", downloaded once."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        if not (folder / name).is_file():
            pickled = " PyTorch's own files are pickles, which can run code, and are not read."
            raise ValueError(f"{folder} has no {name}.{pickled if name.endswith('.safetensors') else ''}")
        return folder / name
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        raise ValueError(f"weights={str(source)!r} is neither a folder nor a Hugging Face name such as 'owner/model'.")
    import huggingface_hub  # slow to import, and rarely needed

    try:
        return Path(huggingface_hub.hf_hub_download(source, name))
    except Exception as error:  # HTTP, the connection and the cache share no class of error
        cause = str(error).strip().partition("\n")[0][:200]
        raise ValueError(
            f"{source!r} is not a local folder, and its {name} could not be fetched from Hugging Face: {cause} "
            "Check the name and the connection, or give a folder that holds the model's files."
        ) from error


def has(source: str | os.PathLike[str], name: str) -> bool:
    """Whether an optional file exists. Mirrors report a missing one in many different ways."""
    try:
        return bool(file(source, name))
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
