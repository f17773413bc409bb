"""A traced loop whose gradient replays it a stretch at a time. `zoo/plan/loops.py` has the idea.

TensorFlow differentiates a loop by changing its operation, so that it also collects every step's activations. We
change it instead into a loop over stretches, which collects the state before each and runs the user's body in an inner
loop. Our gradient goes through the stretches backwards. It runs that inner loop again, and has TensorFlow
differentiate it. The body is the one graph that the user's Python traced, with whatever gradients that defined.
"""

import types
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.framework import auto_control_deps_utils, func_graph
from tensorflow.python.ops import control_flow_util_v2, handle_data_util, list_ops, while_v2

from zoo.backend import replay_count
from zoo.backend.interface import Gradients, Tensor
from zoo.backend.tf import autodiff, loops, order
from zoo.backend.tf.replay import effects, instances


def divide(op: tf.Operation, length: int) -> None:
    """Have the open tape differentiate this loop in stretches. The tape uses the latest record of a tensor."""
    loop = _Stretches(op, length)
    if loop.watched:
        outputs, inputs = [op.outputs[at] for at in loop.with_gradient], [loop.inputs[at] for at in loop.watched]
        record.record_operation_backprop_only("Stretches", outputs, inputs, loop.backward)


class _Stretches(loops.While):
    def __init__(self, op: tf.Operation, length: int) -> None:
        super().__init__(op)
        self._length, self._shapes = length, [y.shape for y in op.outputs]
        self._at_once = op.get_attr("parallel_iterations")
        self.watched = [at for at, x in enumerate(self.inputs) if autodiff.is_watched(x)]
        self.with_gradient = [at for at in self.carried if while_v2._is_trainable(self.body.outputs[at])]

    def backward(self, *upstream: Tensor) -> Gradients:
        replay_count.add(replay_count.Loop())
        with tf.name_scope("gradient_tape"):
            self._written = [at for at, x in enumerate(self.inputs) if x.dtype == tf.resource and self._is_written(x)]
            with self.op.graph.as_default(), control_flow_util_v2.clear_control_inputs():
                taken, *checkpoints = self._collect_states()
            gradients = dict(zip(self.with_gradient, map(tf.convert_to_tensor, upstream), strict=True))
            shapes = {at: self._shapes[at] for at in gradients}
            with order.not_before(list(gradients.values())):  # or a graph makes all loops' zeros in the forward pass
                for at in sorted(set(self.watched) - gradients.keys()):
                    gradients[at] = while_v2._zeros_like(self.inputs[at], self.inputs[at])
                    shapes[at] = gradients[at].shape
            latest = {at: _read(self.inputs[at]) for at in self._written}

            def stretch(left: Tensor, lists: list[Tensor], later: dict[int, Tensor]) -> tuple[Any, ...]:
                lists, earlier = self._replay(tf.minimum(self._length, taken - (left - 1) * self._length), lists, later)
                return left - 1, lists, {at: _shaped(earlier[at], shape) for at, shape in shapes.items()}

            *_, gradients = tf.while_loop(
                lambda left, *_: left > 0,
                stretch,
                (self.op.outputs[0], checkpoints, {at: _shaped(gradients[at], shapes[at]) for at in shapes}),
                (tf.TensorShape([]), [x.shape for x in checkpoints], shapes),
                parallel_iterations=1,
            )
            for at, value in latest.items():
                tf.raw_ops.AssignVariableOp(resource=self.inputs[at], value=value)
            return [tf.identity(gradients[at]) for at in self.watched]

    def _is_written(self, handle: Tensor) -> bool:
        """By the loop, as a dropout layer's seed is, or since. Such a variable counts as a part of the state."""
        users = (op for op in handle.consumers() if op._id_value >= self.op._id_value and not effects.only_reads(op))
        return any(handle in auto_control_deps_utils.get_read_write_resource_inputs(op)[1] for op in users)

    def _states(self, variables: Sequence[Tensor]) -> list[Tensor]:
        return [*(variables[at] for at in self.state), *(_read(variables[at]) for at in self._written)]

    def _collect_states(self) -> list[Tensor]:
        """Change the operation. Its new outputs are the number of steps that it took, and a list for each state."""
        op, count, most, length = self.op, len(self.inputs), self.inputs[1], self._length
        most = most if (steps := self.steps()) is None else steps
        self._like = [(self._shapes[at], self.body.outputs[at].dtype) for at in self.state]
        self._like += [_contents(self.inputs[at]) for at in self._written]
        size = tf.where(most < 0, -1, most // length + 1)
        extra = [tf.constant(0), *(list_ops.empty_tensor_list(*like, max_num_elements=size) for like in self._like)]
        with self.cond.as_default():
            self.cond.outputs[0] = tf.logical_and(self.cond.outputs[0], self.cond.inputs[0] < self.cond.inputs[1])

        def stretch(*given: Tensor) -> list[Tensor]:
            index, most, taken = given[0], given[1], given[count]
            lists = [*map(list_ops.tensor_list_push_back, given[count + 1 :], self._states(given))]
            inner = self._run(self.cond, tf.where(most < 0, length, tf.minimum(length, most - taken)), given[:count])
            del inner._cond_graph, inner._body_graph  # the replay's gradient is about to change the second
            own = {"body": inner.node_def.attr["body"]}
            instances.make_own(inner.type, own, inner.graph)
            inner._set_attr("body", own["body"])
            return [index + 1, most, *inner.outputs[2:], taken + inner.outputs[0], *lists]

        # A stretch that falls short is the last. The user's condition could round otherwise if we asked it again.
        variables, shapes = [*self.inputs, *extra], [*self._shapes, *(x.shape for x in extra)]
        cond = _traced(lambda *given: tf.equal(given[count], given[0] * length), variables, shapes, is_body=False)
        body = _traced(stretch, variables, shapes, is_body=True)
        for at in set(range(1, count)) - set(self.changing):  # XLA must see that these stay as they are
            body.outputs[at] = body.inputs[at]
        for name, graph in {"cond": cond, "body": body}.items():
            op._set_func_attr(name, control_flow_util_v2.create_new_tf_function(graph))
        op._cond_graph, op._body_graph = cond, body
        op._set_type_list_attr("T", body.output_types)
        op._set_shape_list_attr("output_shapes", shapes)
        op._set_attr("parallel_iterations", tf.compat.v1.AttrValue(i=1))
        op._set_attr("_num_original_outputs", tf.compat.v1.AttrValue(i=len(variables)))
        op._add_while_inputs(extra)
        op._add_outputs([x.dtype for x in extra], shapes[count:])
        while_v2._copy_handle_data(body.outputs[count:], op.outputs[count:])
        return list(op.outputs[count:])

    def _replay(
        self, steps: Tensor, lists: Sequence[Tensor], later: dict[int, Tensor]
    ) -> tuple[list[Tensor], dict[int, Tensor]]:
        """Takes the last state from the lists, and gives the rest of them and the gradients before its stretch."""
        # What a list of results holds does not matter, so its gradient stands in for it.
        variables, rest = [later[at] if at in self.results else x for at, x in enumerate(self.inputs)], []
        for at, states, (shape, dtype) in zip([*self.state, *self._written], lists, self._like, strict=True):
            states, value = list_ops.tensor_list_pop_back(states, dtype)
            value.set_shape(shape)
            rest.append(states)
            if at in self.state:
                handle_data_util.copy_handle_data(self.op.outputs[at], value)
                variables[at] = value
            else:
                tf.raw_ops.AssignVariableOp(resource=self.inputs[at], value=value)
        cond = _traced(lambda index, most, *_: index < most, variables, self._shapes, is_body=False)
        inner = self._run(cond, steps, variables)
        like_inner = types.SimpleNamespace(
            inputs=[None, tf.constant(self._length)],  # the size of its lists, which XLA must know as it compiles
            outputs=inner.outputs,
            get_attr=inner.get_attr,
            skip_input_indices=set(range(len(variables))) - later.keys(),
        )
        earlier = while_v2._WhileGrad(like_inner, *map(later.get, range(len(variables))))
        return rest, {at: tf.convert_to_tensor(earlier[at]) for at in later}

    def _run(self, cond: Any, steps: Tensor, variables: Sequence[Tensor]) -> tf.Operation:
        """A loop of the user's body. Each gets its own functions, which XLA changes in place."""
        for graph in (cond, self.body):
            graph.name, graph.outer_graph = f"{graph.name}_again", tf.compat.v1.get_default_graph()
        inputs, at_once = [tf.constant(0), steps, *variables[2:]], self._at_once
        return while_v2._build_while_op(inputs, cond, self.body, self._shapes, at_once, "stretch", len(inputs))[0].op


def _traced(code: Callable[..., Any], like: Sequence[Tensor], shapes: Sequence[Any], is_body: bool) -> Any:
    """The body or the condition of a loop over such variables."""

    def with_contents(*given: Tensor) -> Any:
        while_v2._copy_handle_data(like, given)
        return code(*given)

    name = control_flow_util_v2.unique_fn_name("stretches_", "body" if is_body else "cond")
    graph = (control_flow_util_v2.WhileBodyFuncGraph if is_body else control_flow_util_v2.WhileCondFuncGraph)(name)
    signature = [tf.TensorSpec(shape, x.dtype) for x, shape in zip(like, shapes, strict=True)]
    return func_graph.func_graph_from_py_func(name, with_contents, [], {}, signature=signature, func_graph=graph)


def _shaped(x: Tensor, shape: tf.TensorShape) -> Tensor:
    """Gradients forget some of their sizes. XLA has no `ensure_shape` for a list."""
    x = tf.identity(x)
    x.set_shape(shape)
    return x


def _contents(handle: Tensor) -> tuple[tf.TensorShape, tf.DType]:
    found = handle_data_util.get_resource_handle_data(handle).shape_and_type[0]
    return tf.TensorShape(found.shape), tf.as_dtype(found.dtype)


def _read(handle: Tensor) -> Tensor:
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=_contents(handle)[1])
