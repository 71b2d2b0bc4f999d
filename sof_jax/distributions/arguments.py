"""Reads what users pass as a pair: logits, constraints and distributions."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sof_jax.constraints.base import Constraint
from sof_jax.constraints.everything import Everything
from sof_jax.distributions.base import Distribution, broadcast_batches
from sof_jax.distributions.factored import Factored, Independent


def checked(argument: Any) -> Any:
    """A constraint or a distribution as it is, and logits as an array."""
    if isinstance(argument, Array | np.ndarray | Constraint | Distribution):
        return argument
    if isinstance(argument, list | tuple):
        return jnp.asarray(argument)
    cure = " Compile rules first, with `sof.compile`." if hasattr(argument, "names") else ""
    raise ValueError(
        f"Expected logits, a constraint or a distribution, got {type(argument).__name__}.{cure}"
    )


def as_pair(first: Any, second: Any) -> tuple[Distribution, Distribution]:
    """Two distributions over the same variables, from which either one's padding is left out."""
    p, q = _as_distribution(first, second), _as_distribution(second, first)
    ours, theirs = p.variables, q.variables
    if ours != theirs and (ours.names, ours.domains) != (theirs.names, theirs.domains):
        raise ValueError(
            f"Both sides need the same variables in the same order, got {ours} and {theirs}. "
            "Build a distribution on its constraint's `variables`."
        )
    broadcast_batches(p.batch_shape, q.batch_shape)
    if p.present is not None:
        return p, q.restricted(p.present)
    return (p, q) if q.present is None else (p.restricted(q.present), q)


def same_rules(first: Any, second: Any) -> bool | Array:
    """Whether both sides rest on equal constraints, clamps aside.

    The answer is an array if only the values of traced arguments can tell.
    """
    ours, theirs = _constraint_of(first), _constraint_of(second)
    if ours is None or theirs is None:
        return False
    return equal(ours, theirs) is True or equal(ours.unclamped()[0], theirs.unclamped()[0])


def equal(first: Constraint, second: Constraint) -> bool | Array:
    """Whether two constraints hold the same arrays."""
    if first is second:
        return True
    flattened: list[Any] = [jax.tree.flatten(each) for each in (first, second)]
    (ours, structure), (theirs, other) = flattened
    if structure != other or [*map(jnp.shape, ours)] != [*map(jnp.shape, theirs)]:
        return False
    traced = []
    for a, b in zip(ours, theirs, strict=True):
        if a is b:
            continue
        if isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
            traced.append(jnp.array_equal(a, b))
        elif not np.array_equal(a, b):
            return False
    return functools.reduce(jnp.logical_and, traced) if traced else True


def _constraint_of(argument: Any) -> Constraint | None:
    if isinstance(argument, Distribution):
        return argument.constraint
    return argument if isinstance(argument, Constraint) else None


def _as_distribution(argument: Any, other: Any) -> Distribution:
    if isinstance(argument, Distribution):
        return argument
    if isinstance(argument, Constraint):
        return Factored(argument)
    if not isinstance(other, Constraint | Distribution):
        raise ValueError(
            "Logits take their variables from the other argument, but both are arrays: write "
            "`sof.Independent(variables, logits)` for one of them."
        )
    lender = _constraint_of(other) or Everything(other.variables)
    return Independent(other.variables, lender.flat_logits(argument))
