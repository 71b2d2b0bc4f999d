"""The circuit kernel: one scan from the leaves to the root, and one back.

Arrays here are `[rows, batch]`, so that a gather moves whole rows. Leaves are the log-weights of
the slots, normalised in each variable, which lets a circuit skip the variables it leaves free.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sof_jax.compilers.schedule import Schedule, Sweep

jax.tree_util.register_dataclass(Sweep, ["adds", "gates", "offsets", "outputs"], ["num_rows"])

# log1p(x) / x on [0, 1] to float32's precision, highest power first: 3x XLA's speed on a CPU.
_LOG1P = (
    np.polynomial.Chebyshev.interpolate(lambda x: np.log1p(x) / x, 8, domain=[0, 1])
    .convert(kind=np.polynomial.Polynomial)
    .coef[::-1]
    .tolist()
)

_Gate = Callable[[Array, Array], tuple[list[Array], Any]]
_Operands = Callable[[Array, Array], tuple[Array, Array]]


class Sweeps(NamedTuple):
    """A circuit's schedule, and the `lax.scan` to run it with."""

    schedule: Schedule
    scan: Callable[..., Any] = lax.scan

    def log_mass(self, leaves: Array) -> tuple[Array]:
        """The root's log-probability, `[1, batch]`."""
        return (self._up(leaves, _sum_gate)[0],)

    def log_mass_and_flows(self, leaves: Array) -> tuple[Array, Array]:
        """`log_mass` and its gradient: the probability that a model reaches each leaf."""
        root, shares = self._up(leaves, _sum_gate)
        return root, self._down(root, shares)

    def curvature(self, leaves: Array, tangents: Array) -> tuple[Array]:
        """The Hessian of `log_mass` times `tangents`."""
        plain = Sweeps(self.schedule)
        return (jax.jvp(plain.log_mass_and_flows, (leaves,), (tangents,))[1][1],)

    def best_leaves(self, leaves: Array) -> tuple[Array, Array]:
        """The best model's log-weight and, as 0 or 1, the leaves it reaches."""
        root, choices = self._up(leaves, _max_gate)
        return root, self._down(root, choices)

    def sample_leaves(self, leaves: Array, seeds: Array) -> tuple[Array, Array]:
        """`log_mass` and the leaves that a random model reaches. `seeds` is Threefry key data."""
        root, shares = self._up(leaves, _sum_gate)
        keys = jax.random.wrap_key_data(seeds.T, impl="threefry2x32")
        noise = jax.vmap(lambda key: jax.random.uniform(key, shares.shape[:1]), out_axes=1)(keys)
        return root, self._down(root, (noise < shares).astype(shares.dtype))

    def _up(self, leaves: Array, gate: _Gate) -> tuple[Array, Array]:
        """The root, and the share of each gate's value that comes from its left branch."""

        def operands(buffer: Array, rows: Array) -> tuple[Array, Array]:
            return _add_rows(buffer, rows[:2]), _add_rows(buffer, rows[2:])

        false_and_true = jnp.array([[-jnp.inf], [0]], leaves.dtype).repeat(leaves.shape[1], axis=1)
        given = jnp.concatenate([false_and_true, leaves])
        root, shares = self._sweep(self.schedule.up, given, operands, gate)
        return jnp.minimum(root, 0), lax.collapse(shares, 0, 2)

    def _down(self, root: Array, shares: Array) -> Array:
        """The flow into each leaf. None leaves the root of an example that has no model."""

        def operands(buffer: Array, rows: Array) -> tuple[Array, Array]:
            return _add_rows(buffer, rows[:2]), _gather(shares, rows[2])

        given = jnp.pad((root > -jnp.inf).astype(root.dtype), ((1, 0), (0, 0)))
        return self._sweep(self.schedule.down, given, operands, _split_gate)[0]

    def _sweep(self, sweep: Sweep, given: Array, operands: _Operands, gate: _Gate) -> Any:
        # Operands wait a step in the carry: XLA cannot fuse a gather from the buffer into an
        # update of the same buffer, and would first copy each operand's rows.
        def step(carry: tuple[Array, ...], tables: tuple[Array, ...]) -> Any:
            buffer, sums, *gate_operands = carry
            adds, gates, offset = tables
            results, share = gate(*gate_operands)
            for rows in (sums, *results):
                buffer = lax.dynamic_update_slice_in_dim(
                    buffer, rows, offset, axis=0, allow_negative_indices=False
                )
                offset += len(rows)
            return (buffer, _add_rows(buffer, adds), *operands(buffer, gates)), share

        def idle(width: int) -> Array:
            return jnp.zeros_like(given, shape=(width, given.shape[1]))

        add_width, gate_width = sweep.widths
        buffer = jnp.pad(given, ((0, sweep.num_rows - len(given)), (0, 0)))
        start = (buffer, idle(add_width), idle(gate_width), idle(gate_width))
        (buffer, *_), shares = self.scan(step, start, (sweep.adds, sweep.gates, sweep.offsets))
        return _gather(buffer, sweep.outputs), shares


def _sum_gate(left: Array, right: Array) -> tuple[list[Array], Array]:
    """`logaddexp` and the left branch's share. `where` keeps the Hessian right at ties."""
    left_wins = left > right
    high, low = jnp.where(left_wins, left, right), jnp.where(left_wins, right, left)
    ratio = jnp.exp(low - jnp.where(high > -jnp.inf, high, 0))
    return [high + _log1p(ratio)], jnp.where(left_wins, 1, ratio) / (1 + ratio)


def _max_gate(left: Array, right: Array) -> tuple[list[Array], Array]:
    return [jnp.maximum(left, right)], (left >= right).astype(left.dtype)


def _split_gate(flow: Array, share: Array) -> tuple[list[Array], None]:
    return [flow * share, flow * (1 - share)], None


def _log1p(x: Array) -> Array:
    if x.dtype != jnp.float32:
        return jnp.log1p(x)
    total = x * _LOG1P[0]
    for coefficient in _LOG1P[1:]:
        total = x * (total + coefficient)
    return total


def _add_rows(buffer: Array, rows: Array) -> Array:
    first, *others = (_gather(buffer, each) for each in rows)
    return sum(others, first)


def _gather(buffer: Array, rows: Array) -> Array:
    numbers = lax.GatherDimensionNumbers((1,), (0,), (0,))
    sizes = (1, buffer.shape[1])
    return lax.gather(buffer, rows[:, None], numbers, sizes, mode="promise_in_bounds")
