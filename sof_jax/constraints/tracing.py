"""What our types and control flow need to work under `jit`, `vmap`, `shard_map` and meshes."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])


class Pytree:
    """Every subclass is a pytree, and its `__init__` is free to check its arguments."""

    children: ClassVar[tuple[str, ...]]  # The attributes that hold arrays.
    static: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        def flatten(self: Self) -> tuple[list[Any], tuple[Any, ...]]:
            held = vars(self)
            return [held[name] for name in cls.children], tuple(held[name] for name in cls.static)

        def unflatten(static: tuple[Any, ...], children: Any) -> Any:
            self = object.__new__(cls)  # `__init__` checks arrays, and these may be any leaves.
            vars(self).update(zip(cls.children + cls.static, (*children, *static), strict=True))
            return self

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)


def precisely_jitted(function: Function, static: tuple[str, ...] = ()) -> Function:
    """`jax.jit`, inside which batch axes always broadcast and matmuls never round."""

    @functools.wraps(function)
    def traced(*args: Any, **kwargs: Any) -> Any:
        with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return cast(Function, jax.jit(traced, static_argnames=static))


def on_host(x: Any) -> np.ndarray | None:
    """The values of `x`, for checking, if this process can see them now."""
    is_hidden = any(
        isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "is_fully_addressable", True)
        for leaf in jax.tree.leaves(x)
    )
    return None if is_hidden else np.asarray(x)


def on_any_mesh(function: Callable[..., Array], like: Callable[..., Array], *args: Any) -> Array:
    """`function(*args)`. Under explicit mesh axes its result is sharded as `like(*args)` is."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))
    if (mesh := next((each for each in meshes if each.explicit_axes), None)) is None:
        return function(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        sharding = jax.sharding.NamedSharding(mesh, jax.typeof(like(*args)).sharding.spec)
        automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=sharding)
        return automatic(*args)


@jax.custom_batching.custom_vmap
def anywhere(mask: Array) -> Array:
    """`mask.any()`, over mapped axes too, so that `vmap` does not make a `cond` run both ways."""
    return mask.any()


@anywhere.def_vmap
def _(size: int, batched: Any, mask: Array) -> tuple[Array, bool]:
    return anywhere(mask), False


def select(mask: Array, chosen: T, other: T) -> T:
    """`where` on pytrees whose leaves have the mask's axes first."""
    return jax.tree.map(
        lambda a, b: jnp.where(jnp.expand_dims(mask, range(mask.ndim, b.ndim)), a, b), chosen, other
    )


def redo_where(mask: Array, careful: Callable[[], T], quick: T) -> T:
    """`careful()` in the examples of `mask`. It does not run if there are none."""
    return jax.lax.cond(anywhere(mask), lambda: select(mask, careful(), quick), lambda: quick)


def varying_like(like: Array, tree: T) -> T:
    """Lets a loop's first carry differ between the devices of a `shard_map`, as `like` does."""
    return jax.tree.map(lambda x: x + jnp.zeros_like(like, jnp.result_type(x), shape=()), tree)


def select_examples(stacked: T, indices: Any) -> T:
    """Indexes every leaf. Array indices may be sharded, and the result is then as they are."""
    if not isinstance(indices, Array | np.ndarray | list):
        examples = np.arange(jax.tree.leaves(stacked)[0].shape[0])
        indices = examples[indices]  # Past the end NumPy raises, which ends a `for` loop.
    return _gather(stacked, jnp.asarray(indices))


@jax.jit
def _gather(stacked: Any, indices: Array) -> Any:
    sharding = jax.typeof(indices).sharding
    out_sharding = sharding if sharding.mesh.explicit_axes else None
    return jax.tree.map(lambda leaf: leaf.at[indices].get(out_sharding=out_sharding), stacked)
