"""Constraints on real variables, and integration over them."""

from sof_jax.constraints.region.region import Region, compile_region

__all__ = ["Region", "compile_region"]
