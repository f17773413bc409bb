"""Scans that stack a result of which only the last step's is used, as Keras's recurrent layers do.

The stack and its gradient would outweigh all that a loop keeps when it is replayed through time.
"""

import collections
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend import core

from zoo.backend.jax import equations
from zoo.backend.jax.equations import Equation


def carried(every: Sequence[Equation], results: Sequence[Any]) -> list[Equation]:
    """The same computation, without such stacks."""
    if not any(equation.primitive is lax.scan_p for equation in every):
        return list(every)
    users: dict[core.Var, list[Any]] = collections.defaultdict(list, {y: [None] for y in equations.variables(results)})
    for equation in equations.pruned(every, results):
        for x in equations.variables(equation.invars):
            users[x].append(equation)
    found, gone = list[Equation](), set[core.Var]()
    for equation in every:
        if not gone.isdisjoint(equations.variables(equation.invars)):
            gone.update(y for y in equation.outvars if not users[y] or equation.primitive is lax.rev_p)
        elif equation.primitive is lax.scan_p and (last := _last_steps(equation, users)):
            found += _carrying(equation, last)
            gone.update(last)
        else:
            found.append(equation)
    return found


def _last_steps(scan: Equation, users: dict[core.Var, list[Any]]) -> dict[core.Var, core.Var]:
    """The stacks that are used only for their last step, each with the slice that holds it."""

    def only_user(x: core.Var, primitive: core.Primitive) -> Equation | None:
        return users[x][0] if len(users[x]) == 1 and users[x][0] and users[x][0].primitive is primitive else None

    found = {}
    for stack in scan.outvars[scan.params["num_carry"] :]:
        x, is_first = stack, scan.params["reverse"]
        if (flip := only_user(x, lax.rev_p)) and tuple(flip.params["dimensions"]) == (0,):
            x, is_first = flip.outvars[0], not is_first
        part, step = only_user(x, lax.slice_p), 0 if is_first else scan.params["length"] - 1
        if part and part.params["start_indices"][0] == step and part.outvars[0].aval.shape == (1, *x.aval.shape[1:]):
            found[stack] = part.outvars[0]
    return found


def _carrying(scan: Equation, last: dict[core.Var, core.Var]) -> list[Equation]:
    """The equations to take its place, in which those results are a part of the state."""
    closed, count = scan.params["jaxpr"], scan.params["num_carry"]
    body, stop = closed.jaxpr, scan.params["num_consts"] + count
    moved = [at for at, y in enumerate(scan.outvars) if y in last]
    order = [*range(count), *moved, *(at for at in range(count, len(scan.outvars)) if at not in moved)]
    starts, unused, ends = ([core.Var(body.outvars[at].aval) for at in moved] for _ in range(3))
    body = body.replace(
        invars=[*body.invars[:stop], *unused, *body.invars[stop:]],
        outvars=[body.outvars[at] for at in order],
        debug_info=body.debug_info.with_unknown_names(),
    )
    new = scan.replace(
        invars=[*scan.invars[:stop], *starts, *scan.invars[stop:]],
        outvars=[ends[moved.index(at)] if at in moved else scan.outvars[at] for at in order],
        params={**scan.params, "jaxpr": core.ClosedJaxpr(body, closed.consts), "num_carry": count + len(moved)},
    )
    zeros = [equations.calling(lambda x=x: [jnp.zeros(x.aval.shape, x.aval.dtype)], scan, (), [x]) for x in starts]
    slices = [last[scan.outvars[at]] for at in moved]
    return [*zeros, new, equations.calling(lambda *ys: [y[None] for y in ys], scan, ends, slices)]
