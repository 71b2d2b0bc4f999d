"""Quasi-Monte-Carlo integration and sampling, for a region known only by a test and a box.

Points come from proposals fitted to the integrand. A proposal is an affine image of logistic noise
in coordinates `y` with `x = low + (high - low) * sigmoid(y)`. So it never leaves the box, it can
crowd against the box's faces, and the identity is the uniform distribution.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sof_jax.constraints.region.integrand import (
    Integral,
    Integrand,
    choose,
    rows_at,
    sum_in_blocks,
    weighted_sum,
)
from sof_jax.constraints.tracing import redo_where, select, varying_like

NUM_NODES = 1 << 14  # For each integral.
FIT_NODES = 1 << 11
MAX_FIT_STEPS = 64
METROPOLIS_STEPS = 64

Test = Callable[[Array], Array]


class Proposal(NamedTuple):
    shift: Array  # [proposals, *batch, d]
    scale: Array  # [proposals, *batch, d, d], lower triangular.

    def push(self, noise: Any) -> Array:
        return self.shift + jnp.einsum("...ij,...j->...i", self.scale, noise)

    def log_prob(self, y: Array) -> Array:
        identity = jnp.broadcast_to(jnp.eye(y.shape[-1]), self.scale.shape)
        inverse = jax.scipy.linalg.solve_triangular(self.scale, identity, lower=True)
        noise = jnp.einsum("...ij,...j->...i", inverse, y - self.shift)
        return _log_logistic(noise) - jnp.log(jnp.linalg.diagonal(self.scale)).sum(-1)


def sobol_points(dimension: int, count: int, scrambling: int = 0) -> np.ndarray:
    """Scrambled Sobol points, strictly inside the unit cube."""
    from scipy.stats import qmc  # It takes half a second to import.

    engine = qmc.Sobol(dimension, rng=scrambling)
    return engine.random_base2(math.ceil(math.log2(count)))[:count] + 2.0**-31


def logistic_noise(
    dimension: int, rows: int, proposals: int, rank: int, scrambling: int = 0
) -> np.ndarray:
    """`[rows, proposals, *ones, d]`, with a run of Sobol points for each proposal."""
    uniform = sobol_points(dimension, rows * proposals, scrambling)
    runs = np.log(uniform / (1 - uniform)).reshape(proposals, rows, *[1] * rank, dimension)
    return runs.swapaxes(0, 1)


def _log_logistic(y: Array) -> Array:
    """Unrolled, since XLA reduces a short last axis slowly."""
    sizes = jnp.unstack(jnp.abs(y), axis=-1)
    return -sum(sizes) - 2 * jnp.log(math.prod(1 + jnp.exp(-each) for each in sizes))


class Space(NamedTuple):
    box: Array  # [*batch, 2, d]
    contains: Test

    def points(self, y: Array) -> tuple[Array, Array]:
        """The log-Jacobians, which are -inf outside the region, and the points."""
        low, high = self.box[..., 0, :], self.box[..., 1, :]
        gap = (high - low) * jax.nn.sigmoid(-jnp.abs(y))
        x = jnp.where(y > 0, high - gap, low + gap)
        log_jacobians = _log_logistic(y) + jnp.log(high - low).sum(-1)
        return jnp.where(self.contains(x), log_jacobians, -jnp.inf), x

    def coordinates(self, x: Array) -> Array:
        return jnp.clip(jnp.log((x - self.box[..., 0, :]) / (self.box[..., 1, :] - x)), -20, 20)

    def nodes(self, proposals: Proposal, noise: Array) -> tuple[Array, Array]:
        """Log-weights and points, whose sum over the proposals is an estimate for each row."""
        y = proposals.push(noise)
        log_jacobians, x = self.points(y)
        log_weights = log_jacobians - jax.nn.logsumexp(proposals.log_prob(y[:, :, None]), 2)
        return jax.lax.collapse(log_weights, 0, 2), jax.lax.collapse(x, 0, 2)

    def fit(self, log_target: Callable[[Array], Array], seeds: Array) -> Proposal:
        """Proposals that match the moments of `log_target`, one grown from each of the `seeds`.

        Each step goes as far from the proposal towards the target as leaves the importance
        weights even enough to trust. With no points in the region it shrinks about its seed.
        """
        dimension = seeds.shape[-1]
        noise = jnp.asarray(logistic_noise(dimension, FIT_NODES, 1, seeds.ndim - 2))
        flat = noise.reshape(FIT_NODES, dimension)

        def step(state: tuple[int, Array, Proposal]) -> tuple[int, Array, Proposal]:
            count, arrivals, proposal = state
            log_jacobians, x = self.points(proposal.push(noise))
            log_weights = log_jacobians + log_target(x) - _log_logistic(noise)
            weights, has_arrived = _tempered(jax.lax.stop_gradient(log_weights))
            mean = jnp.tensordot(weights, flat, (0, 0))
            second = jnp.tensordot(weights, flat[:, :, None] * flat[:, None], (0, 0))
            covariance = (second - mean[..., None] * mean[..., None, :]) * 3 / np.pi**2
            size = weights.sum(0) / jnp.maximum((weights**2).sum(0), 1e-30)
            trust = (size / (size + dimension))[..., None, None]
            root = jnp.linalg.cholesky(trust * covariance + (1 - trust) * jnp.eye(dimension) / 4)
            moved = Proposal(proposal.push(mean), proposal.scale @ root)
            has_arrived &= size > 10 * dimension
            return count + 1, arrivals + has_arrived, select(arrivals < 2, moved, proposal)

        scale = jnp.broadcast_to(jnp.eye(dimension) / 4, (*seeds.shape, dimension))
        start = jnp.zeros(seeds.shape[:-1], int), Proposal(self.coordinates(seeds), scale)
        return jax.lax.while_loop(
            lambda state: (state[1] < 2).any() & (state[0] < MAX_FIT_STEPS),
            step,
            (0, *varying_like(seeds, start)),
        )[2]


def _evenness(log_weights: Array) -> Array:
    """The effective number of points: `sum(w)^2 / sum(w^2)`."""
    weights = jnp.exp(log_weights - log_weights.max(0))
    return weights.sum(0) ** 2 / (weights**2).sum(0)


def _tempered(log_weights: Array) -> tuple[Array, Array]:
    """The weights, normalised, to the highest power up to 1 that leaves them even; and if 1."""
    hits = jnp.isfinite(log_weights)
    log_weights = jnp.where(hits, log_weights, -jnp.inf)
    log_weights -= jnp.where(hits.any(0), log_weights.max(0), 0)

    def is_even(halvings: Array) -> Array:
        return _evenness(log_weights * 2**-halvings) >= 0.15 * hits.sum(0)

    def search(bit: Array, enough: Array) -> Array:
        fewer = enough - 16 * 2.0**-bit
        return jnp.where(is_even(fewer), fewer, enough)

    start = jnp.full_like(log_weights[0], 32)
    has_arrived = is_even(0 * start)
    halvings = jnp.where(has_arrived, 0, jax.lax.fori_loop(0, 8, search, start))
    weights = jnp.exp(log_weights * 2**-halvings)
    return weights / jnp.maximum(weights.sum(0), 1), has_arrived


class Rule(NamedTuple):
    """Integrates one integrand over a space, given that space's fixed rule."""

    space: Space
    log_weights: Array  # [nodes, *batch]
    nodes: Array  # [nodes, *batch, d]
    integrand: Integrand

    def fixed_sum(self) -> Integral:
        part = functools.partial(weighted_sum, self.integrand)
        return sum_in_blocks(part, self.integrand.batch_shape, self.log_weights, self.nodes)

    def integrate(self) -> Integral:
        is_uneven, seeds = self._inspect()

        def careful() -> Integral:
            proposals, noise = self._fit(seeds)

            def part(noise: Array) -> Integral:
                return weighted_sum(self.integrand, *self.space.nodes(proposals, noise))

            shape = (len(seeds), *self.integrand.batch_shape)
            log_sum, means = sum_in_blocks(part, shape, noise)
            return Integral(log_sum - math.log(len(noise)), means)

        return redo_where(is_uneven, careful, self.fixed_sum())

    def sample(self, key: Array, count: int) -> Array:
        """Draws `[count, *batch, d]`: nodes chosen by weight, then moved by Metropolis steps."""
        is_uneven, seeds = self._inspect()
        proposals, noise = self._fit(seeds)
        key, start_key = jax.random.split(key)

        def resample(log_weights: Array, nodes: Array) -> Array:
            chosen = choose(start_key, log_weights + self.integrand.log_value(nodes), (count,))
            return rows_at(nodes, chosen)

        def log_target(y: Array) -> tuple[Array, Array]:
            log_jacobians, x = self.space.points(y)
            return log_jacobians + self.integrand.log_value(x), x

        def step(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            y, log_value, _ = state
            noise_key, test_key = jax.random.split(jax.random.fold_in(key, index))
            proposal = jax.tree.map(lambda each: each[index // 2 % len(seeds)], proposals)
            fresh = proposal.push(jax.random.logistic(noise_key, y.shape))
            jumps = index % 2 == 0  # Independent jumps mix fast; short steps work in any shape.
            moved = jnp.where(jumps, fresh, y + (fresh - proposal.shift) / y.shape[-1])
            log_moved, x = log_target(moved)
            bias = jnp.where(jumps, proposal.log_prob(moved) - proposal.log_prob(y), 0)
            odds = log_moved - log_value - bias
            accepted = jnp.log(jax.random.uniform(test_key, odds.shape)) < odds
            return select(accepted, (moved, log_moved, x), state)

        x = select(
            is_uneven[None],
            resample(*self.space.nodes(proposals, noise)),
            resample(self.log_weights, self.nodes),
        )
        y = self.space.coordinates(x)
        return jax.lax.fori_loop(0, METROPOLIS_STEPS, step, (y, log_target(y)[0], x))[2]

    def coverage(self) -> tuple[Array, Array]:
        """For each feature, the effective number of nodes under it, and its best node."""
        log_weights, nodes = self.log_weights[:FIT_NODES], self.nodes[:FIT_NODES]
        energies = jax.lax.stop_gradient(self.integrand.energies(nodes))
        each = jnp.moveaxis(log_weights - energies, 1, 0)
        return _evenness(each), rows_at(nodes, each.argmax(0))

    def _inspect(self) -> tuple[Array, Array]:
        """Whether fitted proposals would do better than the fixed nodes, and seeds for them."""
        counts, seeds = self.coverage()
        return counts.min(0) < 0.5 * _evenness(self.log_weights[:FIT_NODES]), seeds

    def _fit(self, seeds: Array) -> tuple[Proposal, Array]:
        """A proposal for each of the integrand's features, and the noise to push through them."""

        def log_target(x: Array) -> Array:
            return -jnp.einsum("fnf...->nf...", self.integrand.energies(x))

        rows = max(NUM_NODES >> (len(seeds) - 1).bit_length(), FIT_NODES // 2)
        noise = logistic_noise(seeds.shape[-1], rows, len(seeds), seeds.ndim - 2)
        return jax.lax.stop_gradient(self.space.fit(log_target, seeds)), jnp.asarray(noise)
