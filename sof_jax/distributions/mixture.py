"""Mixtures, of discrete distributions or of densities."""

from __future__ import annotations

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from sof_jax.constraints import weights as slots
from sof_jax.constraints.base import Constraint
from sof_jax.constraints.everything import Everything
from sof_jax.constraints.log_space import logsumexp
from sof_jax.constraints.rolled import Rolled, roll
from sof_jax.constraints.tracing import precisely_jitted
from sof_jax.distributions.base import Distribution, Rows, as_weights, broadcast_batches
from sof_jax.distributions.factored import Factored
from sof_jax.distributions.numerics import log_or_impossible, log_softmax
from sof_jax.logic.variables import Variables


class Mixture(Distribution):
    """`sum_k softmax(logits)[k] * components[k]`.

    Args:
        logits: `[..., components]`.
        components: a distribution or a density whose last batch axis runs over the components.

    Example:
        >>> from sof_jax.distributions import Independent
        >>> either = Independent(["a", "b"], jnp.array([[20.0, -20.0], [-20.0, 20.0]]))
        >>> jnp.exp(Mixture(jnp.zeros(2), either).log_prob(jnp.array([[0, 1], [1, 1]]))).round(3)
        Array([0.5, 0. ], dtype=float32)
    """

    children = ("logits", "components")

    def __init__(self, logits: ArrayLike, components: Any) -> None:
        self.logits, self.components = jnp.asarray(logits), components
        batch_shape = _batch_shape_of(components)
        if not batch_shape or self.logits.shape[-1:] != batch_shape[-1:]:
            raise ValueError(
                "Expected one logit for each component along the components' last batch axis; got "
                f"logits of shape {self.logits.shape} and a batch of shape {batch_shape}."
            )
        broadcast_batches(self.logits.shape[:-1], batch_shape[:-1])

    def __repr__(self) -> str:
        return f"Mixture(of {self.components!r})"

    @property
    def variables(self) -> Variables:
        return self._discrete.variables

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return broadcast_batches(self.logits.shape[:-1], tuple(self.components.batch_shape[:-1]))

    @property
    def log_weights(self) -> Array:
        """The normalised logits. A component with no mass leaves its share to the others."""
        logits = log_softmax(slots.as_float(self.logits))
        if not isinstance(self.components, Distribution):
            return logits
        impossible, logits = jnp.broadcast_arrays(self.components.is_impossible(), logits)
        return log_softmax(jnp.where(impossible, -jnp.inf, logits))

    @property
    def _discrete(self) -> Distribution:
        if not isinstance(self.components, Distribution):
            raise ValueError(
                "This needs discrete variables. A mixture of densities has `log_prob` and "
                "`sample`, and goes with a region."
            )
        return self.components

    @property
    def constraint(self) -> Constraint | None:
        shared = self._discrete.constraint
        if shared is None or not shared.batch_shape:
            return shared
        return shared.inner if isinstance(shared, Rolled) and shared.only_adds_last_axis else None

    @property
    def present(self) -> Array | None:
        present = self.components.present
        if present is None or present.ndim == 1:
            return present
        return present[..., 0, :] if present.shape[-2] == 1 else None

    @precisely_jitted
    def log_prob(self, x: ArrayLike) -> Array:
        each = self.components.log_prob(jnp.asarray(x)[..., None, :])
        return logsumexp(self.log_weights + each)

    def draw(self, key: Array, shape: tuple[int, ...]) -> Array:
        choosing, drawing = jax.random.split(key)
        whole = shape + self.batch_shape
        chosen = jax.random.categorical(choosing, self.log_weights, shape=whole)

        def select(x: Array) -> Array:
            x = jnp.array(x, ndmin=len(whole) + 2)
            return jnp.take_along_axis(x, chosen[..., None, None], axis=-2)

        components = self.components
        if _differs_only_by_logits(components):  # Then only the chosen one need be drawn from.
            return components.replace(logits=select(components.logits)).draw(drawing, ())[..., 0, :]
        missing = whole[: len(whole) + 1 - len(components.batch_shape)]
        return select(components.sample(drawing, missing))[..., 0, :]

    def slot_marginals(self) -> Array:
        return (jnp.exp(self.log_weights)[..., None] * self._discrete.slot_marginals()).sum(-2)

    def is_impossible(self) -> Array:
        return (self.log_weights == -jnp.inf).all(-1)

    def rows(self) -> Rows | None:
        rows = self._discrete.rows()
        if rows is not None and rows.assignments.shape[-3:-2] in ((), (1,)):
            shared = jnp.array(rows.assignments, ndmin=3)[..., 0, :, :]
            return Rows(shared, logsumexp(self.log_weights[..., None] + rows.log_probs, -2))
        listing = Everything(self.variables, self.present).listing()
        return listing and Rows.evaluate(self.log_prob, self.batch_shape, listing)

    def rolled(self, rank: int, kept: int = 0) -> Self:
        components = _rolled(self.components, rank, kept + 1)
        return self.replace(logits=roll(self.logits, rank, kept + 1), components=components)

    def restricted(self, present: Array) -> Self:
        return self.replace(components=self.components.restricted(present[..., None, :]))

    def normalized(self) -> Self:
        return self.replace(components=self.components.normalized())

    def shaped_like_logits(self, flat: Array) -> Array:
        return self.components.shaped_like_logits(flat)


def pool(f: Any, weights: ArrayLike | None = None) -> Mixture:
    """The mixture of a batch's outputs, over its first axis.

    An objective against it asks the batch, and not each example, to cover the target.

    Args:
        f: a distribution or a density with batch shape `[rows, ...]`.
        weights: `[rows]`, at least 0, such as a mask of the rows that are not padding.

    Example:
        >>> from sof_jax.distributions import Independent
        >>> pool(Independent(["a"], jnp.array([[30.0], [30.0], [30.0], [-30.0]]))).marginals()
        Array([0.75], dtype=float32)
    """
    batch_shape = _batch_shape_of(f)
    if not batch_shape:
        raise ValueError(f"`pool` mixes a batch over its first axis, but {f} is a single example.")
    if weights is None:
        logits = jnp.zeros(batch_shape[0])
    elif (weights := as_weights(weights)).shape in (batch_shape[:1], batch_shape):
        logits = log_or_impossible(jnp.moveaxis(weights, 0, -1))
    else:
        raise ValueError(f"Expected {batch_shape[0]} weights, one per row, got {weights.shape}.")
    return Mixture(logits, f if len(batch_shape) == 1 else _rolled(f, len(batch_shape), 0))


def _rolled(f: Any, rank: int, kept: int) -> Any:
    """`Distribution.rolled`, also for a density whose arrays all start with its batch axes."""
    if isinstance(f, Distribution):
        return f.rolled(rank, kept)
    own = tuple(f.batch_shape)
    if any(jnp.shape(x)[: len(own)] != own for x in jax.tree.leaves(f)):
        raise ValueError(
            f"{f} can be pooled only if it has one batch axis; `vmap` over the others."
        )
    return jax.tree.map(lambda x: roll(x, rank, kept + x.ndim - len(own)), f)


def _batch_shape_of(components: Any) -> tuple[int, ...]:
    if not hasattr(components, "log_prob"):
        raise ValueError(
            f"Expected a distribution, got {type(components).__name__}. Logits have no variables "
            "to borrow here: write `sof.Independent(variables, logits)`."
        )
    return tuple(components.batch_shape)


def _differs_only_by_logits(components: Any) -> bool:
    return (
        isinstance(components, Factored)
        and components.logits is not None
        and components.support.batch_shape[-1:] in ((), (1,))
    )
