"""The interface of a density, and an adaptor for other libraries' densities."""

from __future__ import annotations

import abc
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from sof_jax.constraints.tracing import Pytree, on_any_mesh, precisely_jitted
from sof_jax.constraints.weights import as_float
from sof_jax.distributions import Distribution, Mixture


class Density(Pytree, abc.ABC):
    """A batch of densities over `dimension` real variables."""

    variables = None  # A density's coordinates have no names.

    def __repr__(self) -> str:
        return f"{type(self).__name__}(dimension={self.dimension}, batch_shape={self.batch_shape})"

    @property
    @abc.abstractmethod
    def dimension(self) -> int: ...

    @property
    @abc.abstractmethod
    def batch_shape(self) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def evaluate(self, x: Array) -> Array:
        """`log_prob`, inside `jit`."""

    @abc.abstractmethod
    def draw(self, key: Array, shape: tuple[int, ...]) -> Array:
        """`sample`, inside `jit`."""

    def log_prob(self, x: ArrayLike) -> Array:
        """The log-density at points `[..., d]`, broadcast against the batch."""
        x = as_float(x)
        if x.shape[-1:] != (self.dimension,):
            raise ValueError(
                f"Expected {self.dimension} coordinates on the last axis for {self}, got shape "
                f"{x.shape}."
            )
        return _log_prob(self, x)

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Array:
        """Samples: `[*shape, *batch, d]`."""
        return _sample(self, key, tuple(np.atleast_1d(shape).astype(int).tolist()))


_log_prob = precisely_jitted(lambda density, x: density.evaluate(x))


@functools.partial(precisely_jitted, static=("shape",))
def _sample(density: Density, key: Array, shape: tuple[int, ...]) -> Array:
    def like(density: Density, key: Array) -> Array:
        return density.evaluate(
            jnp.zeros((*shape, *[1] * len(density.batch_shape), density.dimension))
        )

    return on_any_mesh(lambda density, key: density.draw(key, shape), like, density, key)


class Foreign(Density):
    """Any object with `log_prob`, such as one of distrax's or NumPyro's distributions."""

    children, static = ("source",), ("shape",)

    def __init__(self, source: Any, dimension: int) -> None:
        leaves = jax.tree.leaves(source)
        if all(isinstance(leaf, Array | np.ndarray | float) for leaf in leaves):
            self.source = jax.tree_util.Partial(_identity, source)
        else:  # A fresh function, or `jit` would take an object it has seen to be unchanged.
            self.source = jax.tree_util.Partial(lambda: source)
        try:
            one = _result_shape(source, (dimension,))
            many = _result_shape(source, (3, *one, dimension))
        except (TypeError, ValueError) as error:
            raise ValueError(_expectation(source, dimension)) from error
        if many != (3, *one):
            raise ValueError(_expectation(source, dimension))
        self.shape = (*one, dimension)

    @property
    def dimension(self) -> int:
        return self.shape[-1]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.shape[:-1]

    def evaluate(self, x: Array) -> Array:
        return as_float(self.source().log_prob(x))

    def draw(self, key: Array, shape: tuple[int, ...]) -> Array:
        source = self.source()
        if not hasattr(source, "sample"):
            raise ValueError(
                f"This objective needs samples of the target, and {type(source).__name__} has no "
                "`sample`. Restrict it to a region with `sof.condition`."
            )
        if "seed" in inspect.signature(source.sample).parameters:  # distrax and TFP
            return source.sample(seed=key, sample_shape=shape)
        return source.sample(key, shape)


def _result_shape(source: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    with jax.numpy_rank_promotion("allow"):
        return jax.eval_shape(lambda: source.log_prob(jnp.zeros(shape))).shape


def _identity(x: Any) -> Any:
    return x


def _expectation(source: Any, dimension: int) -> str:
    return (
        f"{type(source).__name__}.log_prob must map points [..., {dimension}] to one value each. "
        "If it scores each coordinate, wrap it in its library's `Independent`."
    )


def is_density(x: Any) -> bool:
    """Whether `x` has a `log_prob` that is not that of a discrete distribution."""
    if isinstance(x, Mixture):
        return is_density(x.components)
    return hasattr(x, "log_prob") and not isinstance(x, Distribution)


def dimension_of(x: Any) -> int | None:
    """The number of coordinates of a density, if it says."""
    if isinstance(x, Mixture):
        return dimension_of(x.components)
    if isinstance(x, Density):
        return x.dimension
    event_shape: Any = getattr(x, "event_shape", ())
    return event_shape[0] if len(event_shape) == 1 else None


def as_density(x: Any, dimension: int) -> Density | Mixture:
    """Checks a user's density, and adapts it if it is not one of ours."""
    if not is_density(x):
        raise ValueError(
            f"Real variables take a density, such as `sof.Normal(mean, scale_tril)`, not "
            f"{type(x).__name__}. To penalise predicted points, use `sof.violations`."
        )
    if dimension_of(x) not in (None, dimension):
        raise ValueError(f"Expected a density over {dimension} variables, got {dimension_of(x)}.")
    if isinstance(x, Mixture):
        return x.replace(components=as_density(x.components, dimension))
    return x if isinstance(x, Density) else Foreign(x, dimension)
