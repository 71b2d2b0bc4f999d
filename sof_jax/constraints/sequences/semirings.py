"""The two ways to combine log-weights: summing them, and keeping the best."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from sof_jax.constraints.log_space import logsumexp
from sof_jax.constraints.tracing import anywhere

_FLOOR = 1e-36  # Stands for the terms that underflow, so that only an impossible sum is zero.
_TRUSTED = 1e-25  # A sum above this does not feel the floor.


class Semiring(NamedTuple):
    sum: Callable[[Array, int], Array]  # Along an axis.
    move: Callable[[Array, Array], Array]  # For each b, the sum of `x[..., a]` if `allowed[a, b]`.


def _log_move(x: Array, allowed: Array) -> Array:
    """One matrix product of probabilities, for `x <= 0`, unless a sum is too small to trust.

    Such a sum cannot be dropped, since a trailing path may win later.
    """
    terms = jnp.where(x == -jnp.inf, 0, jnp.maximum(jnp.exp(x), _FLOOR))
    sums = jnp.matmul(terms, allowed, precision="highest")
    small = sums < _TRUSTED
    quick = jnp.where(small, -jnp.inf, _log(jnp.where(small, 1, sums)))
    return jax.lax.cond(
        anywhere(small & (sums > 0)), lambda: _careful_move(x, allowed), lambda: quick
    )


@jax.checkpoint  # Or the gradient would fill `k * k` terms in every step, needed or not.
def _careful_move(x: Array, allowed: Array) -> Array:
    return logsumexp(_terms(x, allowed), -2)


@jax.custom_jvp
def _log(x: Array) -> Array:
    """`log`, with higher derivatives that never square a tiny `x`."""
    return jnp.log(x)


_log.defjvps(lambda tangent, result, _: tangent * jnp.exp(-result))


def _terms(x: Array, allowed: Array) -> Array:
    return jnp.where(allowed > 0, x[..., None], -jnp.inf)


LOG = Semiring(logsumexp, _log_move)
MAX = Semiring(jnp.max, lambda x, allowed: _terms(x, allowed).max(-2))
