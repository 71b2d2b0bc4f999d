"""Networks for rows of features and for small images."""

import flax.linen as nn
import jax
from jax import Array


class MLP(nn.Module):
    """ReLU layers and a linear output: `[..., features]` to logits `[..., outputs]`.

    Dropout is on only when the call is given a key: `model.apply(params, x, key)`.

    Attributes:
        hidden: The width of each hidden layer.
        outputs: The number of logits.
        dropout: The share of hidden units dropped.
        input_dropout: The share of features dropped.
        output_bias: The initialiser of the logits' bias, such as the labels' prior log-odds.
    """

    hidden: tuple[int, ...]
    outputs: int
    dropout: float = 0.0
    input_dropout: float = 0.0
    output_bias: nn.initializers.Initializer = nn.initializers.zeros

    @nn.compact
    def __call__(self, x: Array, key: Array | None = None) -> Array:
        def drop(x: Array, rate: float, layer: int) -> Array:
            if key is None:
                return x
            return nn.Dropout(rate, deterministic=False)(x, rng=jax.random.fold_in(key, layer))

        x = drop(x, self.input_dropout, 0)
        for layer, width in enumerate(self.hidden, 1):
            x = drop(nn.relu(nn.Dense(width)(x)), self.dropout, layer)
        return nn.Dense(self.outputs, bias_init=self.output_bias)(x)


class CNN(nn.Module):
    """A LeNet: images `[..., height, width]` to logits `[..., outputs]`."""

    outputs: int

    @nn.compact
    def __call__(self, images: Array) -> Array:
        x = images[..., None]
        for channels in (6, 16):
            x = nn.relu(nn.max_pool(nn.Conv(channels, (5, 5), padding="VALID")(x), (2, 2), (2, 2)))
        return MLP((120, 84), self.outputs)(jax.lax.collapse(x, -3))
