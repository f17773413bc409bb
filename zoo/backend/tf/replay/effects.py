"""Which operations give the same result when they run again, and do nothing else."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import op_def_registry

# These are marked as stateless, yet they call Python or exchange tensors with other processes.
_NEVER = ("PyFunc", "EagerPyFunc", "Horovod", "Nccl", "Collective")
# These are marked as stateful, yet they only read a variable or check a value.
_HARMLESS = {
    "ReadVariableOp",
    "ResourceGather",
    "ResourceGatherNd",
    "VariableShape",
    "Assert",
    "CheckNumerics",
    "DeviceIndex",
}
# These do whatever their functions do.
_CALLS = {"If", "Case", "While", "StatefulPartitionedCall"}


@functools.cache
def is_pure(op_type: str) -> bool:
    """Whether every operation of this type is a function of its inputs alone."""
    definition = op_def_registry.get(op_type)
    if definition is None or op_type.startswith(_NEVER):  # an eager call of a tf.function has no definition
        return False
    return not definition.is_stateful and not any(attr.type in ("func", "list(func)") for attr in definition.attr)


def only_reads(op: tf.Operation) -> bool:
    """Whether an operation of a graph can be repeated as long as no variable changes. It may be a branch or a loop."""
    return is_pure(op.type) or _only_reads(op.type, op.node_def.attr)


def _only_reads(op_type: str, attrs: Mapping[str, Any]) -> bool:
    if is_pure(op_type) or op_type in _HARMLESS:
        return True
    if op_type.startswith("CudnnRNN"):
        return not attrs["dropout"].f
    definition = op_def_registry.get(op_type)
    if definition is None or op_type.startswith(_NEVER) or (definition.is_stateful and op_type not in _CALLS):
        return False
    return all(_only_reads(node.op, node.attr) for node in _bodies(attrs))


def _bodies(attrs: Mapping[str, Any]) -> Iterator[Any]:
    """The operations in the functions that these attributes name."""
    for value in attrs.values():
        for function in [value.func] if value.HasField("func") else value.list.func:
            yield from context.context().get_function_def(function.name).node_def
