"""The driver around the pure step: progress, history, evaluation and checkpoints."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import tqdm
from jax.tree_util import Partial

from sof_jax import lagrangian
from sof_jax.training import dispatch
from sof_jax.training.batches import Stream
from sof_jax.training.step import LossFn, State, has_multipliers, init

DEFAULT_REPORTS = 20


class Result(NamedTuple):
    """What `fit` returns."""

    params: Any  # The last parameters or, with `keep_best`, the best.
    state: State  # The last state.
    history: dict[str, np.ndarray]  # Each entry is [reports, ...].


def fit(
    loss_fn: LossFn,
    params: Any,
    optimizer: optax.GradientTransformation,
    stream: Stream = lambda step: None,
    *,
    steps: int,
    seed: int = 0,
    report_every: int | None = None,
    evaluate: Callable[[Any], Mapping[str, Any]] = lambda params: {},
    keep_best: str | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int = 1,
    settings: Mapping[str, Any] | None = None,
    progress: str | None = "training",
) -> Result:
    """Trains on every device."""
    if steps < 1:
        raise ValueError(f"Training needs at least one step, got {steps}.")
    report_every = report_every or -(-steps // DEFAULT_REPORTS)
    mesh = dispatch.data_mesh()
    loss_fn = dispatch.replicate(
        loss_fn if isinstance(loss_fn, Partial) else Partial(loss_fn), mesh
    )
    state = dispatch.replicate(jax.jit(init, static_argnums=1)(params, optimizer, seed), mesh)
    reports: list[dict[str, Any]] = []
    best = None
    with tqdm.tqdm(desc=progress, total=steps, disable=progress is None, unit="step") as bar:
        for start in range(0, steps, report_every):
            span = range(start, min(start + report_every, steps))
            state, means = dispatch.run_steps(loss_fn, optimizer, state, stream, span, bar.update)
            params = dispatch.to_host(state.params)
            if not np.isfinite(means["loss"]):
                raise FloatingPointError(f"The loss is not finite at step {int(state.step)}.")
            scores = dispatch.to_host(dict(evaluate(jax.device_put(params))))
            reports.append({"step": span.stop, **means, **scores})
            if has_multipliers(state):
                reports[-1]["multipliers"] = np.array(lagrangian.multipliers(state.opt_state))
            if not keep_best or reports[-1][keep_best] >= max(r[keep_best] for r in reports):
                best = params
    history = {name: np.array([report[name] for report in reports]) for name in reports[0]}
    return Result(*jax.device_put((best, dispatch.to_host(state))), history)
