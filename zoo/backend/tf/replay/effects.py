"""Which operations of a graph can be repeated although they read variables, or hold functions as a loop does."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from zoo.backend.tf.replay import choices
from zoo.backend.tf.replay.choices import Origin
from zoo.backend.tf.replay.operations import is_pure

# These are marked as stateful, yet they only read a variable or check a value.
_HARMLESS = {
    *("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"),
    *("Assert", "CheckNumerics", "DeviceIndex", "NoOp"),
}
_ASSIGNMENTS = {"AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"}
# These do whatever their functions do.
_CALLS = {
    *("If", "Case", "While", "StatefulPartitionedCall"),
    *("StatelessIf", "StatelessCase", "StatelessWhile", "PartitionedCall"),
}
_RESULT_TYPES = {"Cast": "DstT", "ReadVariableOp": "dtype", "TensorListGetItem": "element_dtype"}


def only_reads(op: tf.Operation) -> bool:
    """Whether it can be repeated as long as no variable changes. A branch or a loop cannot if it makes a choice."""
    return is_pure(op.type) or op.type in _HARMLESS or _only_reads(op.type, op.node_def.attr)


def can_restart(loop: tf.Operation) -> bool:
    """Whether some steps give the same again, from the same state and the same values of the variables.

    Its condition may make a choice, since a replay is told the number of steps.
    """
    attrs = loop.node_def.attr
    [cond] = _functions({"cond": attrs["cond"]})
    is_harmless = all(_only_reads(node.op, node.attr) for node in cond.node_def)
    return is_harmless and _only_reads(loop.type, {"body": attrs["body"]}, _ASSIGNMENTS)


def _only_reads(op_type: str, attrs: Mapping[str, Any], besides: Collection[str] = ()) -> bool:
    if is_pure(op_type) or op_type in _HARMLESS or op_type in besides:
        return True
    if op_type.startswith("CudnnRNN"):
        return not attrs["dropout"].f
    return op_type in _CALLS and all(
        all(_only_reads(node.op, node.attr, besides) for node in function.node_def) and not _makes_choice(function)
        for function in _functions(attrs)
    )


def _functions(attrs: Mapping[str, Any]) -> Iterator[Any]:
    for value in attrs.values():
        for function in [value.func] if value.HasField("func") else value.list.func:
            yield context.context().get_function_def(function.name)


def _makes_choice(function: Any) -> bool:
    """Its operations are in order, and name their inputs as `operation:result:number`."""
    origins = {
        argument.name: Origin.ROUNDED if choices.holds_floats(tf.as_dtype(argument.type)) else Origin.FIXED
        for argument in function.signature.input_arg
    }
    for node in function.node_def:
        inputs = (origins.get(name.partition(":")[0], Origin.ROUNDED) for name in node.input if name[0] != "^")
        attr = _RESULT_TYPES.get(node.op)
        makes_floats = attr is None or choices.holds_floats(tf.as_dtype(node.attr[attr].type))
        if (origin := choices.origin_of_result(node.op, inputs, makes_floats)) is None:
            return True
        origins[node.name] = origin
    return False
