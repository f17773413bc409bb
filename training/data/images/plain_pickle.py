"""Reads a pickled dict of plain data and byte arrays, and runs no code that the file names."""

import io
import pickle
from typing import Any

import numpy as np


def loads(content: bytes) -> dict[str, Any]:
    """The dict, with str keys. Raises ValueError if the file is damaged or holds anything but plain data."""
    try:
        stored = _Unpickler(io.BytesIO(content), encoding="bytes").load()
        return {
            key.decode() if isinstance(key, bytes) else key: value.array() if isinstance(value, _Recorded) else value
            for key, value in stored.items()
        }
    except Exception as error:  # a damaged pickle may raise nearly anything
        raise ValueError(str(error) or type(error).__name__) from error


class _Recorded:
    """Takes the place of NumPy's constructors, which can be made to read arbitrary memory, and keeps the arguments."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def array(self) -> np.ndarray:
        if self.state is None:  # protocol 5
            content, dtype, shape, order = self.arguments
        else:
            _version, shape, dtype, fortran, content = self.state
            order = "F" if fortran else "C"
        if dtype.arguments[0] not in ("u1", b"u1"):
            raise ValueError("it holds an array that is not of uint8")
        return np.frombuffer(content, np.uint8).reshape(shape, order=order)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("ndarray", "dtype", "_reconstruct", "_frombuffer"):
            return _Recorded
        if (module, name) == ("_codecs", "encode"):  # how Python 3 spells bytes in protocol 2
            return lambda text, _encoding: text.encode("latin1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, and only plain data is loaded")
