"""Flax Linen networks. Each returns logits."""

from sof_jax.models.feedforward import CNN, MLP
from sof_jax.models.recurrent import BiLSTM

__all__ = ["CNN", "MLP", "BiLSTM"]
