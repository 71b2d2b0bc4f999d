"""Measures a region that is known only by a test and a box, on the host."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sof_jax.compilers.regions.tables import Measures, moments
from sof_jax.constraints.region.sobol import NUM_NODES, Proposal, Space, Test, logistic_noise
from sof_jax.constraints.tracing import precisely_jitted

SURVEY_NODES, SURVEYS = 1 << 17, 8  # For the volume, in independent scramblings.
SURVEY_PROPOSALS, UNIFORM_PROPOSALS = 16, 4


@precisely_jitted
def _draw(test: Test, box: Any, proposals: Proposal, noise: Any) -> tuple[Array, Array]:
    return Space(box, test).nodes(proposals, noise)


@precisely_jitted
def _grow(test: Test, box: Any, seeds: Any) -> Proposal:
    return Space(box, test).fit(lambda x: jnp.zeros(x.shape[:-1]), seeds)


def survey(test: Test, box: np.ndarray, seeds: np.ndarray) -> Measures:
    """The volume, moments and a fixed rule. The error is three standard errors over scramblings."""
    dimension = box.shape[1]

    def uniform(copies: int) -> Any:
        return Proposal(np.zeros((copies, dimension)), np.tile(np.eye(dimension), (copies, 1, 1)))  # type: ignore[arg-type]

    def hits(proposals: Proposal, scrambling: int) -> tuple[np.ndarray, np.ndarray]:
        rows = SURVEY_NODES // len(proposals.shift)
        noise = logistic_noise(dimension, rows, len(proposals.shift), 0, scrambling)
        log_weights, x = (np.asarray(each, float) for each in _draw(test, box, proposals, noise))
        return np.exp(log_weights[log_weights > -np.inf]) / rows, x[log_weights > -np.inf]

    runs = [hits(uniform(1), scrambling) for scrambling in range(SURVEYS)]
    found = np.concatenate([seeds, *(x for _, x in runs)])
    if len(found) and len(runs[0][1]) < SURVEY_NODES / 20:
        fitted = _grow(test, box, _far_apart(found, box, SURVEY_PROPOSALS - UNIFORM_PROPOSALS))
        both = jax.tree.map(
            lambda *parts: np.concatenate(parts), uniform(UNIFORM_PROPOSALS), fitted
        )
        runs = [hits(both, SURVEYS + scrambling) for scrambling in range(SURVEYS)]
    weights, nodes = map(np.concatenate, zip(*runs, strict=True))
    if len(nodes) < NUM_NODES / 16:
        raise ValueError(
            f"The region is empty, or fills too little of its box to be measured: {len(nodes)} of "
            f"{SURVEYS * SURVEY_NODES:,} points lie in it. Tighten the box, or widen the region."
        )
    volumes = [each.sum() for each, _ in runs]
    error = 3 * np.std(volumes, ddof=1) / math.sqrt(SURVEYS) + 1e-6 * np.mean(volumes)
    rule = nodes[:NUM_NODES], weights[:NUM_NODES]
    return Measures(np.mean(volumes), error, box, *moments(nodes, weights), *rule)


def _far_apart(points: np.ndarray, box: np.ndarray, count: int) -> np.ndarray:
    """Picks points one by one, each the farthest from those before it."""
    chosen, gaps = [0], np.full(len(points), np.inf)
    for _ in range(count - 1):
        offsets = (points - points[chosen[-1]]) / (box[1] - box[0])
        gaps = np.minimum(gaps, np.linalg.norm(offsets, axis=1))
        chosen.append(int(gaps.argmax()))
    return points[chosen]
