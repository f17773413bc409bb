"""XLA deletes nodes from its instance of a body that reads variables, and crashes if that instance is used again."""

from collections.abc import Mapping
from typing import Any

from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import ops as tf_ops

_REWRITTEN = ("While", "If")


def make_own(op_type: str, attrs: Mapping[str, Any], graph: Any) -> None:
    """Change the attributes of a copy of a loop or a branch, so that it and those inside it get new instances."""
    for value in attrs.values() if op_type in _REWRITTEN else ():
        if value.HasField("func"):
            value.func.attr["_replay"].s = graph.unique_name("instance").encode()
            value.func.name = _with_own_insides(graph._get_function(value.func.name), graph)


def _with_own_insides(function: Any, graph: Any) -> str:
    """The name of the function, or of a copy of it."""
    definition = function.definition  # a new one each time
    if not any(node.op in _REWRITTEN for node in definition.node_def):
        return function.name
    for node in definition.node_def:
        make_own(node.op, node.attr, graph)
    definition.signature.name += f"_instance_{tf_ops.uid()}"
    graph._add_function_recursive(atomic_function.from_function_def(definition, function.function_type))
    return definition.signature.name
