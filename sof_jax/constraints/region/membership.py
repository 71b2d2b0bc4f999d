"""Tests of whether points lie in a region."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from sof_jax.compilers.regions.tables import Gates
from sof_jax.constraints.region.integrand import INSIDE, leading


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class SignTest:
    """A formula as arrays, so that a batch may hold a different one for each example.

    The fields are those of `Gates`, after any batch axes.
    """

    origin: Array
    scale: Array
    monomials: Array
    coefficients: Array
    strict: Array
    from_atoms: Array
    from_gates: Array
    limits: Array
    depth: int = field(metadata={"static": True})

    @classmethod
    def from_gates_table(cls, gates: Gates) -> SignTest:
        return cls(**{**jax.device_put(gates)._asdict(), "depth": gates.depth})

    def __call__(self, points: Array, *, surely: bool = False) -> Array:
        """With `surely`, a point fails if rounding leaves the sign of a polynomial in doubt."""
        # Arrays here are `[terms, ...]`: a short last axis would not vectorise.
        scaled = jnp.moveaxis((points - self.origin) / self.scale, -1, 0)

        def column(vector: Array) -> Array:
            return leading(vector, vector.ndim - 1, scaled.ndim - 1)

        monomials = jnp.ones_like(scaled[:1])
        factors = jnp.concatenate([monomials, scaled])
        for indices in jnp.unstack(self.monomials, axis=-1):
            monomials = monomials * _times(factors, jax.nn.one_hot(indices, len(factors)).mT)
        values = _times(monomials, self.coefficients)
        atoms = jnp.where(column(self.strict), values < 0, values <= 0)
        lows, highs = map(column, jnp.unstack(self.limits, axis=-2))
        from_atoms = counts = _times(atoms, self.from_atoms)
        for _ in range(self.depth):  # Each round settles the gates one level further up.
            gates = (lows <= counts) & (counts <= highs)
            counts = from_atoms + _times(gates, self.from_gates)
        is_known = jnp.isfinite(values)
        if surely:
            sizes = _times(jnp.abs(monomials), jnp.abs(self.coefficients))
            is_known &= jnp.abs(values) >= 2 * jnp.finfo(values.dtype).eps * sizes
        return checkpoint_name(gates[0] & is_known.all(0), INSIDE)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class PredicateTest:
    """A user's function of one point, which counts only inside `box`."""

    box: Array
    predicate: Callable[[Array], Array] = field(metadata={"static": True})

    def __call__(self, points: Array, *, surely: bool = False) -> Array:
        """The predicate defines the region, so its answer is always sure."""
        within = (self.box[..., 0, :] <= points) & (points <= self.box[..., 1, :])
        return within.all(-1) & jnp.vectorize(self.predicate, signature="(d)->()")(points)


def _times(rows: Array, matrix: Array) -> Array:
    return jnp.einsum("i...,...ij->j...", rows.astype(matrix.dtype), matrix)
