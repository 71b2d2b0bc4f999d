"""A chain's rules in soft logic. The violation of `a -> b` is the t-norm of `a` and `not b`.

Every function takes the tags' probabilities `[..., length, k]`, which are 0 on padding, and sums
over positions.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from sof_jax.constraints.sequences.recursion import Lattice, by_role
from sof_jax.constraints.sequences.tagging import Roles
from sof_jax.constraints.soft import conjoin

SPAN_RULES = ("start", "end", "no start", "no end", "span")

_LOG_ZERO = -1e4  # Its exp is 0, and unlike -inf it can be multiplied by 0.
_matmul = functools.partial(jnp.matmul, precision="highest")


def transition_violations(logic: str, lattice: Lattice, probs: Array) -> Array:
    """`[..., k + 2]`: that a legal tag follows each tag, comes first, and comes last."""
    forbidden = jnp.column_stack([~lattice.allowed.T, ~lattice.first, ~lattice.last])
    illegal = _matmul(probs, forbidden.astype(probs.dtype))
    moves = conjoin(logic, probs, _following(illegal[..., :-2])).sum(-2)
    is_last = _positions(lattice, probs) + 1 == lattice.lengths[..., None]
    last = jnp.where(is_last, illegal[..., -1], 0).sum(-1, keepdims=True)
    ends = jnp.concatenate([illegal[..., 0, -2:-1], last], -1)
    return jnp.concatenate([moves, jnp.where(ends > 1, 1, ends)], -1)


def span_violations(logic: str, lattice: Lattice, probs: Array) -> Array:
    """`[..., 5 * roles]`: each of `SPAN_RULES`, for each role that is not exempt."""
    assert lattice.roles
    start, inside, end, alone = _span_marks(logic, lattice.roles, probs)
    positions = _positions(lattice, probs)
    in_order = positions[..., None] < positions[..., None, :]
    longer = lattice.spans & in_order & (positions < lattice.lengths[..., None])[..., None, :]
    backwards = longer.swapaxes(-1, -2)
    starts, ends = longer.any(-1, keepdims=True), backwards.any(-1, keepdims=True)
    may_be_alone = jnp.diagonal(lattice.spans, axis1=-2, axis2=-1)[..., None]
    by_position = [
        jnp.where(starts, conjoin(logic, start, _none(logic, longer, end)), 0),
        jnp.where(ends, conjoin(logic, end, _none(logic, backwards, start)), 0),
        jnp.where(starts, 0, start),
        jnp.where(ends, 0, end),
        jnp.where(may_be_alone, 0, alone) + _whole_spans(logic, lattice.spans, start, inside, end),
    ]
    return jnp.concatenate([each.sum(-2) for each in by_position], -1)


def _span_marks(logic: str, roles: Roles, probs: Array) -> tuple[Array, ...]:
    """The truths that a longer span starts, goes on, or ends, and that a token is a span alone."""
    begin, inside, last, unit = (
        by_role(probs, tags[~roles.exempt], 0)
        for tags in (roles.begin, roles.inside, roles.last, roles.unit)
    )
    if roles.marks_ends:
        return begin, inside, last, unit
    goes_on = _following(inside)
    start, alone = conjoin(logic, begin, goes_on), conjoin(logic, begin, 1 - goes_on)
    return start, inside, conjoin(logic, inside, 1 - goes_on), alone


def _none(logic: str, chosen: Array, truths: Array) -> Array:
    """For each `i`, the truth that no `truths[..., j, :]` with `chosen[..., i, j]` holds."""
    if logic == "godel":
        return 1 - jnp.where(chosen[..., None], truths[..., None, :, :], 0).max(-2)
    chosen = chosen.astype(truths.dtype)
    if logic == "lukasiewicz":
        return 1 - _matmul(chosen, truths)
    certain = truths >= 1
    logs = jnp.where(certain, _LOG_ZERO, jnp.log1p(-jnp.where(certain, 0, truths)))
    return jnp.exp(_matmul(chosen, logs))


def _whole_spans(logic: str, spans: Array, start: Array, inside: Array, end: Array) -> Array:
    """For each end, the summed truth of the spans that end there and are not allowed."""
    positions = jnp.arange(start.shape[-2])

    @jax.checkpoint
    def step(running: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        position, may_end, *marks = inputs
        start, inside, end = (jnp.broadcast_to(each[..., None, :], running.shape) for each in marks)
        broken = jnp.where(may_end[..., None], 0, conjoin(logic, running, end)).sum(-2)
        here = (positions == position)[:, None]
        return jnp.where(here, start, conjoin(logic, running, inside)), broken

    marks = (jnp.moveaxis(each, -2, 0) for each in (start, inside, end))
    inputs = positions, jnp.moveaxis(spans, -1, 0), *marks
    zeros = jnp.zeros_like(jnp.where(spans[..., :1], start, 0))
    return jnp.moveaxis(jax.lax.scan(step, zeros, inputs)[1], 0, -2)


def _following(truths: Array) -> Array:
    """The truths at the next position, and 0 after the last."""
    return jnp.concatenate([truths[..., 1:, :], jnp.zeros_like(truths[..., :1, :])], -2)


def _positions(lattice: Lattice, probs: Array) -> Array:
    return jnp.arange(probs.shape[-2])[(None,) * lattice.lengths.ndim]
