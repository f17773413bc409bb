"""The modules for measuring and verifying a step, which only TensorFlow has."""

from typing import Any

from zoo.backend.compatibility import require_tensorflow


class Missing:
    """Stands for such a module. Its names can be mentioned, as in an annotation, but not called."""

    @staticmethod
    def unconverted(function: Any) -> Any:
        return function

    def __getattr__(self, name: str) -> type:
        return type(name, (), {"__init__": lambda *_, **__: require_tensorflow(name)})
