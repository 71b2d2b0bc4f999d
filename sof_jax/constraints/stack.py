"""A different formula for each example."""

from collections.abc import Iterable
from typing import Any


def stack(constraints: Iterable[Any]) -> Any:
    """Joins compiled constraints over the same variables along a new batch axis, on the host.

    `stacked[indices]` picks each example's constraint. It works inside `jit`, and new indices do
    not recompile.

    Example:
        >>> import sof_jax as sof
        >>> stacked = sof.stack([sof.compile(f"bool a, b\\na {op} b") for op in ("and", "or")])
        >>> stacked.count.tolist()
        [1, 3]
    """
    constraints = list(constraints)
    if not constraints:
        raise ValueError("Expected at least one constraint to stack.")
    first = constraints[0]
    for position, each in enumerate(constraints):
        if not hasattr(each, "stack") or each.batch_shape:
            raise ValueError(
                f"Only single results of `sof.compile` can be stacked, but entry {position} is "
                f"{each!r}. Apply `given` or `clamp` to the stack instead of to its entries."
            )
        if each.variables != first.variables:
            raise ValueError(
                f"Stacked constraints must declare the same variables in the same order, but entry "
                f"0 has {first.variables} and entry {position} has {each.variables}."
            )
    return type(first).stack(constraints)
