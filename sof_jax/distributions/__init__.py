"""Distributions over discrete variables, and mixtures of anything."""

from sof_jax.distributions.base import Distribution
from sof_jax.distributions.factored import Independent
from sof_jax.distributions.mixture import Mixture, pool
from sof_jax.distributions.tables import Joint, Weighted

__all__ = ["Distribution", "Independent", "Joint", "Mixture", "Weighted", "pool"]
