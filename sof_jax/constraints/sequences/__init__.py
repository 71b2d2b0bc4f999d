"""Constraints on sequences: legal transitions, allowed spans, and rules within each position."""

from sof_jax.constraints.sequences.build import transitions
from sof_jax.constraints.sequences.chain import Chain
from sof_jax.constraints.sequences.tagging import Tagging, bio, bioul

__all__ = ["Chain", "Tagging", "bio", "bioul", "transitions"]
