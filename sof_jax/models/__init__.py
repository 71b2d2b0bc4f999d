"""Flax Linen networks. Each returns logits."""

from sof_jax.models.feedforward import CNN, MLP

__all__ = ["CNN", "MLP"]
