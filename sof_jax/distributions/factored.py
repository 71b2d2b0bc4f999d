"""One family, `exp(w.s - A(w))` on a support: independent, conditioned and uniform outputs."""

from __future__ import annotations

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from sof_jax.constraints import weights as slots
from sof_jax.constraints.base import Constraint
from sof_jax.constraints.everything import Everything
from sof_jax.constraints.rolled import roll, rolled
from sof_jax.constraints.tracing import precisely_jitted
from sof_jax.distributions.base import Distribution, Rows, as_variables, broadcast_batches
from sof_jax.distributions.numerics import finite, override, power, round_into
from sof_jax.distributions.tables import Table
from sof_jax.logic.variables import NO_VALUE, Variables


class Factored(Distribution):
    """Independent outputs, restricted to the models of `support` and renormalised.

    With no logits, it is uniform on the models.
    """

    children = ("support", "logits", "held_normalizer")
    static = ("by_position",)

    def __init__(self, support: Constraint, logits: ArrayLike | None = None) -> None:
        self.support = support
        self.logits: Array | None = None
        self.held_normalizer: Array | None = None
        self.by_position = False
        if logits is not None:
            logits = jnp.asarray(logits)
            self.logits = flat = jnp.asarray(support.flat_logits(logits))
            self.by_position = flat.shape[-1:] != logits.shape[-1:]
            self.variables.check_width(flat.shape, self.variables.num_logits, "logits")
            broadcast_batches(support.batch_shape, flat.shape[:-1])

    @property
    def variables(self) -> Variables:
        return self.support.variables

    @property
    def batch_shape(self) -> tuple[int, ...]:
        own = () if self.logits is None else self.logits.shape[:-1]
        return broadcast_batches(self.support.batch_shape, own)

    @property
    def constraint(self) -> Constraint | None:
        return self.support

    @property
    def present(self) -> Array | None:
        return self.support.present

    @property
    def weights(self) -> Array:
        """`w`: the log-probabilities before conditioning, or zeros. Padding has zeros."""
        if self.logits is None:
            return jnp.zeros(self.variables.num_slots)
        if self.present is None:
            return slots.log_probs(self.variables, self.logits)
        present = slots.spread(self.variables, self.present)
        logits = jnp.where(present[..., self.variables.num_booleans :], self.logits, 0)
        return jnp.where(present, slots.log_probs(self.variables, logits), 0)

    def log_normalizer(self) -> Array:
        """`A(w)`."""
        if self.held_normalizer is not None:
            return self.held_normalizer
        if self.logits is None:
            return self.support.uniform_moments()[0]
        return self.log_mass(self.support)

    def normalized(self) -> Self:
        return self.replace(held_normalizer=self.log_normalizer())

    def log_mass(self, constraint: Constraint, exponent: float = 1) -> Array:
        """`A(exponent * w)` on `constraint`. The exponent is 0, 1/2, 1 or 2."""
        if self.logits is None or self.present is not None or exponent == 0:
            is_normalized = exponent == 1 and self.logits is not None
            total = constraint.log_mass if is_normalized else constraint.log_partition
            return total(power(self.weights, exponent))
        if exponent == 1:
            return constraint.log_wmc(self.logits)
        logits = slots.as_float(self.logits)
        log_sum = _log_power_sum(self.variables, logits, exponent)
        return constraint.log_wmc(exponent * logits) + log_sum

    def moments(self) -> tuple[Array, Array]:
        """`A(w)` and the probability of each slot."""
        if self.logits is None:
            return self.support.uniform_moments()
        return self.support.moments(self.weights)

    def possible_slots(self, marginals: Array, costs: Array) -> Array:
        """Which slots the distribution can take; exact wherever their `costs` make it matter.

        A marginal that is zero by logic comes out of a circuit as rounding error, and one that is
        not can be smaller than that. Only a model that takes the slot settles it.
        """
        if self.logits is None and self.support.exact_marginals:
            return marginals > 0
        weights, marginals, costs = jax.lax.stop_gradient((self.weights, marginals, costs))
        scale = jnp.exp(weights)  # The rounding error is in proportion to this.
        matters = (costs == jnp.inf) | (scale * jnp.abs(costs) > 100)
        doubtful = (weights != -jnp.inf) & (marginals <= 1e-4 * scale) & matters

        def witness(state: tuple[Array, Array]) -> tuple[Array, Array]:
            unseen, _ = state
            model = self.support.best_model(jnp.where(weights == -jnp.inf, -jnp.inf, unseen * 1.0))
            seen = unseen & slots.indicators(self.variables, model)
            return unseen & ~seen, seen.any()

        unseen, _ = jax.lax.while_loop(lambda state: state[1], witness, (doubtful, doubtful.any()))
        return (weights != -jnp.inf) & ~unseen

    @precisely_jitted
    def log_prob(self, x: ArrayLike) -> Array:
        return override(~self.support.contains(x), -jnp.inf, self._log_density(jnp.asarray(x)))

    def _log_density(self, x: Array) -> Array:
        """`log_prob` for models. A matrix product serves many assignments and examples at once."""
        taken = slots.indicators(self.variables, x)
        known = slots.per_variable(jnp.any, self.variables, taken) | (x == NO_VALUE)
        if self.present is not None:
            known = known | ~self.present
        weights = self.weights
        dot = functools.partial(jnp.einsum, "...s,...s->...", taken.astype(weights.dtype))
        is_ruled_out = ~known.all(-1) | (dot((weights == -jnp.inf).astype(weights.dtype)) > 0)
        log_density = dot(finite(weights)) - finite(self.log_normalizer())
        return override(is_ruled_out, -jnp.inf, log_density)

    def draw(self, key: Array, shape: tuple[int, ...]) -> Array:
        weights = self.support.broadcast(self.weights)
        return self.support.sample_model(key, jnp.broadcast_to(weights, shape + weights.shape))

    def slot_marginals(self) -> Array:
        return self.moments()[1]

    def is_impossible(self) -> Array:
        return self.log_normalizer() == -jnp.inf

    @precisely_jitted
    def mode(self) -> Array:
        return self.support.best_model(self.weights)

    @precisely_jitted
    def entropy(self) -> Array:
        log_normalizer, marginals = self.moments()
        return round_into(finite(log_normalizer) - (marginals * finite(self.weights)).sum(-1), 0)

    def rows(self) -> Rows | None:
        listing = self.support.listing()
        if listing is None:
            listing = Everything(self.variables, self.present).listing()
            return listing and Rows.evaluate(self.log_prob, self.batch_shape, listing)
        return Rows.evaluate(self._log_density, self.batch_shape, listing)

    def rolled(self, rank: int, kept: int = 0) -> Self:
        logits = None if self.logits is None else roll(self.logits, rank, kept + 1)
        held = None if self.held_normalizer is None else roll(self.held_normalizer, rank, kept)
        support = rolled(self.support, rank, kept)
        return self.replace(support=support, logits=logits, held_normalizer=held)

    def restricted(self, present: Array) -> Distribution:
        return self if self.present is not None else Table.of(self).restricted(present)

    def shaped_like_logits(self, flat: Array) -> Array:
        return self.support.by_position(flat) if self.by_position else flat


class Independent(Factored):
    """Independent outputs: a sigmoid for each Boolean, and a softmax for each other variable.

    Args:
        variables: such as `rules.variables`.
        logits: `[..., variables.num_logits]`.

    Example:
        >>> Independent(["ripe", "red"], jnp.array([2.0, -1.0])).mode()
        Array([1, 0], dtype=int32)
    """

    def __init__(self, variables: Any, logits: ArrayLike) -> None:
        super().__init__(Everything(as_variables(variables)), logits)

    @property
    def constraint(self) -> None:
        return None

    def log_normalizer(self) -> Array:
        return jnp.zeros(())

    def normalized(self) -> Self:
        return self

    def moments(self) -> tuple[Array, Array]:
        marginals = jnp.exp(self.weights)
        if self.present is not None:
            marginals = jnp.where(slots.spread(self.variables, self.present), marginals, 0)
        return self.log_normalizer(), marginals

    def possible_slots(self, marginals: Array, costs: Array) -> Array:
        return self.weights != -jnp.inf

    @precisely_jitted
    def log_prob(self, x: ArrayLike) -> Array:
        """The log-probability of assignments `[..., variables]`; a `NO_VALUE` is summed out."""
        return self._log_density(jnp.asarray(x))

    def restricted(self, present: Array) -> Self:
        return self.replace(support=Everything(self.variables, present))


def _log_power_sum(variables: Variables, logits: Array, exponent: float) -> Array:
    """`log sum_s p(s)^exponent` over all assignments, for an exponent of 1/2 or 2.

    For a sigmoid, `sum sqrt(p) = sqrt(1 + sech(l / 2))` and `sum p^2 = 1 / (1 + sech(l))`.
    """
    scale, factor = {0.5: (0.5, 0.5), 2: (1, -1)}[exponent]
    booleans, others = (slots.take(logits, each) for each in variables.columns_by_kind)
    decay = jnp.exp(scale * jnp.where(booleans > 0, -booleans, booleans))
    total = factor * jnp.log1p(2 * decay / (1 + decay**2)).sum(-1)
    if not len(softmaxes := variables.softmaxes):
        return total
    powers = jnp.exp(exponent * slots.log_probs(softmaxes, others))
    sums = slots.per_variable(jnp.sum, softmaxes, powers)
    return total + jnp.log(sums).sum(-1)
