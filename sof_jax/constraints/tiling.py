"""Runs a sweep over a batch: in tiles that bound its memory, and on more than one CPU core."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from sof_jax.compilers.schedule import Schedule
from sof_jax.constraints.sweeps import Sweeps

Kernel = Callable[..., tuple[Array, ...]]
"""A method of `Sweeps`: from arrays `[rows, batch]` to arrays `[rows, batch]`."""

_CPU_TILE = 128  # Narrower rows vectorise badly, and wider ones leave the cache.
_TILE_VALUES = 2**28  # A device's buffers for one tile hold at most about this many.


def run(
    kernel: Kernel, schedule: Schedule, arrays: Sequence[Array], *, is_cpu: bool, devices: int
) -> tuple[Array, ...]:
    """Applies the kernel to arrays `[..., rows]`, whose first axes are the schedule's, if any."""
    if schedule.up.offsets.ndim > 1:
        each = functools.partial(run, kernel, is_cpu=False, devices=devices)
        return jax.vmap(each)(schedule, arrays)

    batch_shape = arrays[0].shape[:-1]
    size = math.prod(batch_shape)
    up, down = schedule
    per_example = up.num_rows + down.num_rows + up.gates.size // 4
    tile = _CPU_TILE * devices if is_cpu else max(_TILE_VALUES // per_example, 1) * devices
    flat = [array.reshape(size, array.shape[-1]) for array in arrays]
    if is_cpu and devices == 1:
        results = _on_one_cpu(kernel, schedule, flat)
    else:
        results = _interleaved(kernel, schedule, flat, max(-(-size // tile), 1))
    return tuple(result.reshape(*batch_shape, result.shape[-1]) for result in results)


def _interleaved(
    kernel: Kernel, schedule: Schedule, arrays: list[Array], tiles: int
) -> list[Array]:
    """Deals the examples to the tiles in turn, so that each tile is sharded as the batch is."""
    size = len(arrays[0])
    width = -(-size // tiles)
    padded = (jnp.pad(array, ((0, tiles * width - size), (0, 0))) for array in arrays)
    dealt = [array.reshape(width, tiles, array.shape[-1]).transpose(1, 2, 0) for array in padded]
    results = lax.map(lambda tile: kernel(Sweeps(schedule), *tile), dealt)
    return [lax.collapse(result.transpose(2, 0, 1), 0, 2)[:size] for result in results]


def _on_one_cpu(kernel: Kernel, schedule: Schedule, arrays: list[Array]) -> list[Array]:
    sweeps = Sweeps(schedule, _compiled_scan if jax.__version_info__ < (0, 11) else lax.scan)

    def run_tile(tile: list[Array]) -> list[Array]:
        return [result.T for result in kernel(sweeps, *(array.T for array in tile))]

    size = len(arrays[0])
    if size <= _CPU_TILE:
        return run_tile(arrays)
    import os

    cores = int(os.environ.get("CORES", 2))
    tiles = -(-size // (_CPU_TILE * cores))
    width = -(-size // (tiles * cores))
    padded = (jnp.pad(array, ((0, cores * tiles * width - size), (0, 0))) for array in arrays)
    dealt = [array.reshape(cores, tiles, width, array.shape[-1]) for array in padded]
    results = [lax.map(run_tile, [array[core] for array in dealt]) for core in range(cores)]
    return [lax.collapse(jnp.concatenate(r), 0, 2)[:size] for r in zip(*results, strict=True)]


def _compiled_scan(step: Callable[..., Any], start: Any, tables: Any) -> Any:
    """A scan that XLA compiles whole, as it does unasked from JAX 0.11 on.

    Otherwise it dispatches each operation of each step, which takes longer than running it.
    """
    results = jax.jit(functools.partial(lax.scan, step))(start, tables)
    return set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")
