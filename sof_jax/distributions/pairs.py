"""The few functions of two discrete distributions from which every objective follows.

Each takes a closed form where the pair has one. Failing that, it sums over the assignments of
one side; failing that, over samples of the target.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from sof_jax.constraints import weights as slots
from sof_jax.constraints.base import MAX_LISTED_MODELS, Constraint, Listing
from sof_jax.constraints.log_space import logsumexp
from sof_jax.distributions.base import Distribution, Rows, TooManyModels
from sof_jax.distributions.factored import Factored, Independent
from sof_jax.distributions.mixture import Mixture
from sof_jax.distributions.numerics import finite, override, power, round_into
from sof_jax.distributions.tables import Joint, Table

DEFAULT_SAMPLES = 1024


class Route(NamedTuple):
    """What a pair may assume, and how it may estimate."""

    same_rules: bool  # The two `constraint`s are known to be equal, but for any clamps.
    key: Array | None = None
    num_samples: int | None = None


class Points(NamedTuple):
    """Weighted assignments: a sum over all of them is `(exp(log_measure) * term).sum(-1)`."""

    log_p: Array
    log_q: Array
    log_measure: Array | float = 0.0


def log_overlap(p: Distribution, q: Distribution, a: float, b: float, route: Route) -> Array:
    """`log sum_s p(s)^a q(s)^b`. With `a` of 0, the sum runs over the support of `p`."""
    if isinstance(p, Factored) and isinstance(q, Factored):
        if (total := _factored_overlap(p, q, a, b, route)) is not None:
            return total
    elif a == 1 and _is_cheaper_by_component(p, q):
        assert isinstance(p, Mixture)
        each = log_overlap(p.components, q.with_component_axis(), a, b, route)
        return logsumexp(p.log_weights + each)
    elif b == 1 and _is_cheaper_by_component(q, p):
        assert isinstance(q, Mixture)
        each = log_overlap(p.with_component_axis(), q.components, a, b, route)
        return logsumexp(q.log_weights + each)
    log_p, log_q, log_measure = _points(p, q, route, either_side=True)
    return logsumexp(log_measure + power(log_p, a) + power(log_q, b))


def log_squared_norm(p: Distribution, route: Route) -> Array:
    """`log sum_s p(s)^2`."""
    if isinstance(p, Table):
        return logsumexp(2 * p.rows().log_probs)
    return log_overlap(p, p, 1, 1, route._replace(same_rules=p.constraint is not None))


def kl(p: Distribution, q: Distribution, route: Route) -> Array:
    """`sum_s p(s) log(p(s) / q(s))`."""
    if isinstance(p, Factored) and isinstance(q, Factored):
        if isinstance(q, Independent) or route.same_rules:
            return _factored_kl(p, q)
        if isinstance(p, Independent) and p.rows() is None:
            return override(_strays_from(p, q.support), jnp.inf, _factored_kl(p, q))
    log_p, log_q, log_measure = _points(p, q, route, either_side=False)
    total = (jnp.exp(log_measure + log_p) * (finite(log_p) - finite(log_q))).sum(-1)
    has_mass = log_p != -jnp.inf
    is_infinite = (has_mass & (log_q == -jnp.inf)).any(-1) | ~has_mass.any(-1)
    is_estimate = isinstance(log_measure, Array)  # Clipping an estimate would bias it.
    return override(is_infinite, jnp.inf, total if is_estimate else round_into(total, 0))


def total_variation(p: Distribution, q: Distribution, route: Route) -> Array:
    """`1 - sum_s min(p(s), q(s))`, which needs only the assignments that one side can take."""
    log_p, log_q, log_measure = _points(p, q, route, either_side=True)
    return round_into(1 - jnp.exp(log_measure + jnp.minimum(log_p, log_q)).sum(-1), 0)


def _factored_overlap(p: Factored, q: Factored, a: float, b: float, route: Route) -> Array | None:
    """`A(a w_p + b w_q) - a A_p - b A_q` on the common support, if that is known."""
    if isinstance(p, Independent):
        support, clamp = q.support, None
    elif isinstance(q, Independent):
        support, clamp = p.support, None
    elif route.same_rules:
        support, clamp = p.support, q.support.unclamped()[1]
    else:
        return None
    if p is q:
        total = p.log_normalizer() if p.logits is None else p.log_mass(support, a + b)
    elif clamp is None and p.logits is None:
        total = q.log_mass(support, b)
    else:
        weights = power(p.weights, a) + power(q.weights, b)
        total = support.log_partition(weights if clamp is None else weights + clamp)
    normalizers = b * finite(q.log_normalizer()) + (a * finite(p.log_normalizer()) if a else 0)
    return override(total == -jnp.inf, -jnp.inf, total - normalizers)


def _factored_kl(p: Factored, q: Factored) -> Array:
    """`<marginals of p, w_p - w_q> - A_p + A_q`, for a `p` within the rules of `q`."""
    log_normalizer, marginals = p.moments()
    clamp = q.support.unclamped()[1]
    ruled_out = (q.weights if clamp is None else q.weights + clamp) == -jnp.inf
    costs = finite(p.weights) - finite(q.weights)
    possible = p.possible_slots(marginals, jnp.where(ruled_out, jnp.inf, costs))
    expected = (jnp.where(possible, marginals, 0) * costs).sum(-1)
    total = expected - finite(log_normalizer) + finite(q.log_normalizer())
    is_infinite = (possible & ruled_out).any(-1) | (log_normalizer == -jnp.inf)
    return override(is_infinite, jnp.inf, round_into(total, 0))


def _strays_from(p: Independent, constraint: Constraint) -> Array:
    """Whether `p` can take an assignment that is no model, in a space too large to list.

    With finite logits it can take any. Otherwise this looks at the whole of `p`'s support evenly,
    at its two extreme corners, and at `p` itself.
    """
    weights = jax.lax.stop_gradient(constraint.broadcast(p.weights))
    slope = jnp.broadcast_to(16.0 * jnp.arange(weights.shape[-1]), weights.shape)
    probes = jnp.stack([0 * slope, slope, -slope, weights]) + power(weights, 0)
    is_seen = (constraint.log_mass(slots.normalize(p.variables, probes)[0]) < -1e-4).any(0)
    return is_seen | ((weights > -jnp.inf).all(-1) & constraint.is_known_to_exclude())


def _is_cheaper_by_component(mixture: Distribution, other: Distribution) -> bool:
    """Whether a sum that is linear in `mixture` should run over its components."""
    if not isinstance(mixture, Mixture) or isinstance(other, Table):
        return False
    if not isinstance(other, Mixture) or (rows := mixture.rows()) is None:
        return True
    # A pair of components costs an `exp` and a `log` for each slot; a row, one multiplication.
    return rows.log_probs.shape[-1] > 16 * other.logits.shape[-1]


def _points(p: Distribution, q: Distribution, route: Route, *, either_side: bool) -> Points:
    """Assignments that cover the mass of `p` or, if `either_side` will do, of one of the two."""
    p_rows, q_rows = p.rows(), q.rows() if either_side or isinstance(q, Joint) else None
    if p_rows and q_rows and isinstance(p, Joint) and isinstance(q, Joint):
        return Points(p_rows.log_probs, q_rows.log_probs)
    if q_rows and (not p_rows or q_rows.log_probs.shape[-1] < p_rows.log_probs.shape[-1]):
        return Points(_at(p, q_rows.assignments), q_rows.log_probs)
    if p_rows:
        return Points(p_rows.log_probs, _at(q, p_rows.assignments))
    if route.key is None:
        raise TooManyModels(
            f"This objective has no closed form between {p} and {q}, and there are too many "
            f"assignments to list (over {MAX_LISTED_MODELS:,}). Pass `key=` and `num_samples=` for "
            "an estimate from samples of the target."
        )
    count = route.num_samples or DEFAULT_SAMPLES
    samples = jnp.moveaxis(p.sample(route.key, (count,)), 0, -2)
    log_p = _at(p, samples) + jnp.where(p.is_impossible()[..., None], -jnp.inf, 0)
    # The samples depend on `p`. Importance weights, all equal in value, carry that gradient.
    fixed = jax.lax.stop_gradient(finite(log_p))
    log_measure = -fixed - logsumexp(finite(log_p) - fixed)[..., None]
    return Points(log_p, _at(q, samples), log_measure)


def _at(distribution: Distribution, assignments: Array) -> Array:
    listing = Listing(assignments, jnp.array(True))
    return Rows.evaluate(distribution.log_prob, distribution.batch_shape, listing).log_probs
