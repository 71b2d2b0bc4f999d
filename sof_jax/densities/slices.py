"""A normal's mass on slices along the last axis, in closed form, however narrow or far it is."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sof_jax.constraints.region.integrand import Integrand
from sof_jax.densities.normal import LOG_ROOT_TAU, Normal

_KNEE = 3.0


def slice_integrand(normal: Normal, batch_shape: tuple[int, ...]) -> Integrand:
    def log_value(starts: Array, lengths: Array) -> Array:
        outer, low, width = _whitened(normal, starts, lengths)
        log_normalizer = (normal.log_scales[..., :-1] + LOG_ROOT_TAU).sum(-1)
        return log_interval_mass(low, width) - outer - log_normalizer

    def energies(starts: Array, lengths: Array) -> Array:
        # Each end is a feature of its own: it may cut in where the nearest point does not move.
        outer, low, width = _whitened(normal, starts, lengths)
        ends = jnp.stack([jnp.clip(0, low, low + width), low, low + width])
        return outer + ends**2 / 2

    return Integrand(
        batch_shape, log_value, energies, thickness=jnp.exp(normal.log_scales[..., -1])
    )


def quantile(normal: Normal, levels: Array, starts: Array, lengths: Array) -> Array:
    """What share of the way along each slice holds `levels` of the normal's mass on it."""
    _, low, width = _whitened(normal, starts, lengths)
    wanted = jnp.log(levels) + log_interval_mass(low, width)

    def bisect(bit: Array, share: Array) -> Array:
        further = share + 2.0**-bit
        return jnp.where(log_interval_mass(low, further * width) < wanted, further, share)

    return jax.lax.fori_loop(1, jnp.finfo(low.dtype).nmant + 2, bisect, jnp.zeros_like(wanted))


def _whitened(normal: Normal, starts: Array, lengths: Array) -> tuple[Array, Array, Array]:
    """The energy of the outer coordinates, and each slice's start and length in sigmas."""
    *outer, low = normal.whiten(starts)
    sigma = normal.scale_tril[..., -1, -1]
    low = low * jnp.sign(sigma)
    return sum((z * z / 2 for z in outer), jnp.zeros_like(low)), low, lengths * (1 / jnp.abs(sigma))


def log_interval_mass(low: Array, width: Array) -> Array:
    """`log(Phi(low + width) - Phi(low))`, with accurate derivatives at any distance."""
    is_empty = width == 0
    width = jnp.where(is_empty, 1, width)
    # By symmetry, let the end nearer to zero be the lower one.
    near = jnp.where(low + width / 2 < 0, -low - width, low)
    middle, far = near + width / 2, near + width

    # The difference of the two tails would cancel on a thin slice, where a series does better.
    is_thin = width * jnp.maximum(middle, 1) < (0.35 if low.dtype == jnp.float32 else 0.02)
    square, product = (jnp.where(is_thin, each, 0) ** 2 for each in (width, width * middle))
    series = (product - square) / 24 + (product**2 - 6 * product * square + 3 * square**2) / 1920
    thin = width * (1 + series) / math.sqrt(math.tau)

    is_tail = near > 0
    inner = _scaled_tail(jnp.where(is_tail, near, -near))
    outer = _scaled_tail(far) * jnp.exp(-jnp.where(is_tail, width * middle, far * far / 2))
    thick = jnp.where(is_tail, inner, 1 - inner * jnp.exp(-near * near / 2)) - outer
    factored = jnp.where(is_thin, middle, jnp.where(is_tail, near, 0))
    log_mass = jnp.log(jnp.where(is_thin, thin, thick)) - factored**2 / 2
    return jnp.where(is_empty, -jnp.inf, log_mass)


def _scaled_tail(x: Array) -> Array:
    """`exp(x^2 / 2) * (1 - Phi(x))` for `x >= 0`."""
    t = _KNEE / (_KNEE + x)
    centred, value = 2 * t - 1, 0.0
    for coefficient in _tail_polynomial(10 if x.dtype == jnp.float32 else 22):
        value = value * centred + coefficient
    return t * value


@functools.cache
def _tail_polynomial(degree: int) -> list[float]:
    """The coefficients, highest first, of `_scaled_tail(x) / t` in `2 t - 1`."""
    from scipy.special import erfcx

    def exact(centred: np.ndarray) -> np.ndarray:
        t = (centred + 1) / 2
        return erfcx(_KNEE * (1 / t - 1) / math.sqrt(2)) / 2 / t

    series = np.polynomial.chebyshev.chebinterpolate(exact, degree)
    return np.polynomial.chebyshev.cheb2poly(series)[::-1].tolist()
