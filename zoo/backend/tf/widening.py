"""Running a traced function in float64, to see what it computes when rounding is taken away.

We rewrite the finished graph, and run none of the model's Python again. So the copy has the operations that were
chosen for the model's own types, its replays, tiles and gradients included, and any mistake that is in them.

Every float tensor that passes between two operations becomes float64. An operation that cannot take it, or whose
meaning depends on its type, gets casts around it. Random draws are among those, so dropout keeps its masks.
"""

import contextlib
import functools
import re
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import kernels, op_def_registry

from zoo.backend.interface import Tensor
from zoo.backend.tf import wide_batch_norm

RunError = tf.errors.OpError

_FLOAT32, _FLOAT64 = tf.float32.as_datatype_enum, tf.float64.as_datatype_enum
_WIDE = {dtype.as_datatype_enum: _FLOAT64 for dtype in (tf.float16, tf.bfloat16, tf.float32)}
_WIDE[tf.complex64.as_datatype_enum] = tf.complex128.as_datatype_enum
_TIED_TO_TYPE = re.compile("^Const$|Random|TruncatedNormal|Multinomial|Bitcast|PyFunc")


class Widened:
    """A function from `programs.trace`, in float64. It uses the same variables. Call it inside its context."""

    def __init__(self, program: Any) -> None:
        self.narrow_ops: set[str] = set()  # the types of those that have no float64 kernel, and so still round
        self._program, self._suffix = program, f"_wide_{uuid.uuid4().hex}"
        self._added: set[str] = set()

    def __enter__(self) -> "Widened":
        self._name = self._function(self._program.function_def.signature.name)
        return self

    def __exit__(self, *_: object) -> None:
        for name in self._added:
            context.context().remove_function(name)

    def __call__(self, *inputs: Tensor) -> Any:
        program = self._program
        given = [tf.convert_to_tensor(x) for x in (*inputs, *program.captured_inputs)]
        wide = [tf.cast(x, _WIDE[enum]) if (enum := x.dtype.as_datatype_enum) in _WIDE else x for x in given]
        results = iter(context.context().call_function(self._name.encode(), wide, len(program.outputs)))
        return tf.nest.map_structure(lambda y: None if y is None else next(results), program.structured_outputs)

    def _function(self, name: str) -> str:
        """Register a wide copy of a function and of all that it calls. Returns the copy's name."""
        if (wide_name := name + self._suffix) in self._added:
            return wide_name
        function = type(original := context.context().get_function_def(name))()
        function.CopyFrom(original)
        function.signature.name = wide_name
        for argument in (*function.signature.input_arg, *function.signature.output_arg):
            argument.type = _WIDE.get(argument.type, argument.type)
            if argument.type != tf.resource.as_datatype_enum:  # a loop's list of tensors notes their type
                argument.ClearField("handle_data")
                argument.ClearField("experimental_full_type")
        nodes, moved = list(function.node_def), dict[str, str]()
        for node in nodes:
            node.ClearField("experimental_type")
            if node.op in wide_batch_norm.OPS:
                moved |= _call_instead(node, wide_batch_norm.function(node.op, functools.partial(_attribute, node)))
                continue
            self._widen(node)
            for index, (output, dtype) in enumerate(_outputs(node)):
                if dtype in _WIDE:
                    moved[output] = _cast(function, f"{node.name}/wide_{index}", output, dtype, _WIDE[dtype])
        for node in nodes:
            for index, dtype in enumerate(_input_types(node)):
                source = moved.get(node.input[index], node.input[index])
                if dtype in _WIDE:
                    source = _cast(function, f"{node.name}/narrow_{index}", source, _WIDE[dtype], dtype)
                node.input[index] = source
        function.ret.update({key: moved.get(source, source) for key, source in function.ret.items()})
        context.context().add_function_def(function)
        self._added.add(wide_name)
        return wide_name

    def _widen(self, node: Any) -> None:
        definition = op_def_registry.get(node.op)
        has_variable = any(argument.type == tf.resource.as_datatype_enum for argument in definition.input_arg)
        if has_variable or _TIED_TO_TYPE.search(node.op):
            return
        for name in (each.name for each in definition.attr):
            value = _attribute(node, name)
            for callee in (value.func,) if value.HasField("func") else value.list.func:
                callee.name = self._function(callee.name)
            if value.type in _WIDE:
                node.attr[name].type = _widest(node.op, name, value.type)
            elif value.list.type:
                node.attr[name].list.type[:] = [_WIDE.get(dtype, dtype) for dtype in value.list.type]
        if any(dtype in _WIDE for dtype in (*_input_types(node), *(dtype for _, dtype in _outputs(node)))):
            self.narrow_ops.add(node.op)


@contextlib.contextmanager
def unoptimized() -> Iterator[None]:
    """A context in which a traced function runs the very kernels that its code runs eagerly."""
    eager = context.context()
    before = eager.function_call_options
    config = tf.compat.v1.ConfigProto.FromString(before.config_proto_serialized)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    eager.function_call_options = context.FunctionCallOptions(config_proto=config)
    try:
        yield
    finally:
        eager.function_call_options = before


@functools.cache
def _widest(op: str, attribute: str, dtype: int) -> int:
    """The widest type that both the operation's definition and one of its kernels take for this attribute."""

    def allows(constraints: Sequence[Any], wide: int) -> bool:
        lists = (each.allowed_values.list.type for each in constraints if each.name == attribute)
        return all(not allowed or wide in allowed for allowed in lists)

    # What has no kernel for a CPU is XLA's or cuDNN's, and those take every type that the definition does.
    own = [kernel for kernel in kernels.get_registered_kernels_for_op(op).kernel if kernel.device_type == "CPU"]
    for wide in (_WIDE[dtype], _FLOAT32) if _WIDE[dtype] == _FLOAT64 else (_WIDE[dtype],):
        if allows(op_def_registry.get(op).attr, wide) and (not own or any(allows(k.constraint, wide) for k in own)):
            return wide
    return dtype


def _attribute(node: Any, name: str) -> Any:
    """A graph may leave out one that has its default."""
    if name in node.attr:
        return node.attr[name]
    return next(each.default_value for each in op_def_registry.get(node.op).attr if each.name == name)


def _types(node: Any, argument: Any) -> list[int]:
    """Of the tensors that one argument of an operation's definition stands for."""
    if argument.type_list_attr:
        return list(_attribute(node, argument.type_list_attr).list.type)
    count = _attribute(node, argument.number_attr).i if argument.number_attr else 1
    return [_attribute(node, argument.type_attr).type if argument.type_attr else argument.type] * count


def _input_types(node: Any) -> list[int]:
    return [dtype for argument in op_def_registry.get(node.op).input_arg for dtype in _types(node, argument)]


def _outputs(node: Any) -> list[tuple[str, int]]:
    return [
        (f"{node.name}:{argument.name}:{index}", dtype)
        for argument in op_def_registry.get(node.op).output_arg
        for index, dtype in enumerate(_types(node, argument))
    ]


def _cast(function: Any, name: str, source: str, given: int, wanted: int) -> str:
    node = function.node_def.add(name=name, op="Cast", input=[source])
    node.attr["SrcT"].type, node.attr["DstT"].type, node.attr["Truncate"].b = given, wanted, False
    return f"{name}:y:0"


def _call_instead(node: Any, callee: Any) -> dict[str, str]:
    """Turn `node` into a call of a function in float64. Returns the new names of its results."""
    before, count = _outputs(node), len(_input_types(node))
    node.op = "PartitionedCall"
    node.ClearField("attr")
    node.attr["f"].func.name = callee.function_def.signature.name
    node.attr["Tin"].list.type[:], node.attr["Tout"].list.type[:] = [_FLOAT64] * count, [_FLOAT64] * len(before)
    return {old: new for (old, _), (new, _) in zip(before, _outputs(node), strict=True)}
