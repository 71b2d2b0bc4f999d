"""A constraint compiled to a circuit, or a stack of them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from sof_jax.collector import collector_paused
from sof_jax.compilers import counting, schedule
from sof_jax.compilers.nnf import Nnf
from sof_jax.constraints import kernel
from sof_jax.constraints import weights as slots
from sof_jax.constraints.base import (
    MAX_LISTED_MODELS,
    Constraint,
    Listing,
    or_no_value,
    without_gradient_if_impossible,
)
from sof_jax.constraints.tracing import select_examples
from sof_jax.logic.variables import Variables

_MIN_LISTED_ROWS = 16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Circuit(Constraint):
    """The circuit is data: only its variables and its tables' rounded shapes are static."""

    variables: Variables = dataclasses.field(metadata={"static": True})
    tables: schedule.Schedule
    log_count: Array
    uniform_marginals: Array  # [..., slots]
    has_non_model: Array
    listed: Listing | None  # With value indices for assignments, in the narrowest type.

    exact_marginals = True

    @classmethod
    @collector_paused()
    def from_nnf(cls, nnf: Nnf) -> Circuit:
        """Schedules a satisfiable circuit for the default device."""
        log_count, marginals = counting.uniform_moments(nnf)
        floor = np.where(marginals > 0, np.finfo(np.float32).tiny, 0)
        is_few = log_count < math.log(MAX_LISTED_MODELS + 0.5)
        circuit: Any = (
            schedule.schedule(nnf, _step_cost()),
            np.float64(log_count),
            np.maximum(marginals, floor),
            np.bool_(not counting.is_tautology(nnf, log_count)),
            _listing(nnf) if is_few else None,
        )
        return cls(nnf.variables, *_to_device(circuit))

    @classmethod
    @collector_paused()
    def stack(cls, circuits: Sequence[Circuit]) -> Circuit:
        """Single circuits over the same variables, along a new batch axis."""
        circuits = jax.tree.map(np.asarray, list(circuits))
        listings = [c.listed for c in circuits if c.listed is not None]
        rows = max((len(each.is_model) for each in listings), default=0)
        listed = jax.tree.map(
            lambda *parts: np.stack([_pad_rows(part, rows) for part in parts]),
            *(listings if len(listings) == len(circuits) else [None]),
        )
        stacked: Any = (
            schedule.stack([c.tables for c in circuits], _step_cost()),
            np.stack([c.log_count for c in circuits]),
            np.stack([c.uniform_marginals for c in circuits]),
            np.stack([c.has_non_model for c in circuits]),
            listed,
        )
        return cls(circuits[0].variables, *_to_device(stacked))

    def __getitem__(self, indices: Any) -> Circuit:
        if not self.batch_shape:
            raise TypeError("Only a stack of constraints can be indexed; see `sof.stack`.")
        return select_examples(self, indices)

    def __repr__(self) -> str:
        batch = f", batch_shape={self.batch_shape}" if self.batch_shape else ""
        return f"Circuit({self.variables}{batch})"

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return jnp.shape(self.log_count)

    @property
    def size(self) -> int:
        """The number of edges of a single circuit, on the host."""
        return sum(len(gate.inputs) for _, gate in self.to_nnf().live_gates())

    @collector_paused()
    def to_nnf(self, example: tuple[int, ...] = ()) -> Nnf:
        """The logical circuit, on the host; for a stack, that of one example."""
        return schedule.recover(jax.tree.map(lambda t: np.asarray(t)[example], self.tables))

    def log_partition(self, weights: Array) -> Array:
        total = kernel.log_partition(self.tables, slots.as_float(weights))
        return without_gradient_if_impossible(total)

    def log_mass(self, log_probs: Array) -> Array:
        return self.log_wmc(slots.logits_of(self.variables, log_probs))

    def log_wmc(self, logits: Array) -> Array:
        return kernel.log_wmc(self.tables, slots.as_float(logits))

    @jax.jit
    def best_model(self, weights: Array) -> Array:
        tops = slots.per_variable(jnp.max, self.variables, weights)
        shifts = slots.spread(self.variables, jnp.where(tops > -jnp.inf, tops, 0))
        root, reached = kernel.best_leaves(self.tables, weights - shifts)
        return self._complete(root, reached, weights, found=(tops > -jnp.inf).all(-1))

    @jax.jit
    def sample_model(self, key: Array, weights: Array) -> Array:
        log_probs, total = slots.normalize(self.variables, self.broadcast(weights))
        path_key, free_key = jax.random.split(key)
        seeds = jax.random.bits(path_key, (*log_probs.shape[:-1], 2), jnp.uint32)
        root, reached = kernel.sample_leaves(self.tables, log_probs, seeds)
        scores = log_probs + jax.random.gumbel(free_key, log_probs.shape, log_probs.dtype)
        return self._complete(root, reached, scores, found=total > -jnp.inf)

    def _complete(self, root: Array, reached: Array, scores: Array, found: Array) -> Array:
        """The leaves reached, and for each variable left free its value of highest score."""
        scores = jnp.where(reached, jnp.inf, jnp.broadcast_to(scores, reached.shape))
        found = jnp.broadcast_to(found, root.shape) & (root > -jnp.inf)
        return or_no_value(found, slots.choose(self.variables, scores))

    @collector_paused()
    def count_models(self, allowed: np.ndarray) -> np.ndarray:
        nnfs = np.empty(self.batch_shape, object)
        for example in np.ndindex(self.batch_shape):
            nnfs[example] = self.to_nnf(example)
        return np.vectorize(counting.count, [object], signature="(),(n)->()")(nnfs, allowed)

    def listing(self) -> Listing | None:
        if self.listed is None:
            return None
        indices, is_model = self.listed
        lows = jnp.broadcast_to(self.variables.lows, indices.shape)
        return Listing(indices.astype(jnp.int32) + lows, is_model)

    def is_known_to_exclude(self) -> ArrayLike:
        return self.has_non_model

    def uniform_moments(self) -> tuple[Array, Array]:
        return self.log_count, self.uniform_marginals


def _step_cost() -> float:
    """What starting a step costs, in adds. An accelerator wants few, wide steps."""
    return 10.0 if jax.default_backend() == "cpu" else 1000.0


def _listing(nnf: Nnf) -> Listing:
    models = counting.list_models(nnf).astype(np.min_scalar_type(nnf.variables.sizes.max()))
    rows = max(1 << (len(models) - 1).bit_length(), _MIN_LISTED_ROWS)
    padded: Any = (_pad_rows(models, rows), np.arange(rows) < len(models))
    return Listing(*padded)


def _pad_rows(array: Any, rows: int) -> np.ndarray:
    return np.concatenate([array, np.zeros((rows - len(array), *array.shape[1:]), array.dtype)])


def _to_device(tree: Any) -> Any:
    with jax.ensure_compile_time_eval():  # Stays concrete when compiled inside a trace.
        return jax.device_put(tree)
