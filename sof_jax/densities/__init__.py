"""Densities over real variables."""

from sof_jax.constraints.region import Region
from sof_jax.densities.normal import Normal
from sof_jax.densities.truncated import Truncated, Uniform

__all__ = ["Normal", "Region", "Truncated", "Uniform"]
