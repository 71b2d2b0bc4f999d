"""A small constrained problem for the loop's tests, and a program that trains it.

`python -m tests.training_problem OUTPUT CHECKPOINT_DIR [PORT PROCESS]`
"""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sof_jax as sof
from sof_jax import training

RANDOM = np.random.default_rng(0)
DATA = {"x": RANDOM.normal(size=(50, 3)).astype("f"), "y": RANDOM.normal(size=(50, 2)).astype("f")}
PARAMS = {"w": RANDOM.normal(size=(3, 2)).astype("f"), "b": np.ones(2, "f")}


def make_optimizer(dual_rate=0.1):
    dual = optax.sgd(dual_rate, momentum=0.5)
    return sof.primal_dual(optax.adam(0.02), 2, dual, warmup=2, interval=2, interval_growth=1)


OPTIMIZER = make_optimizer()


def loss_fn(params, batch, key):
    """It uses the key and a plain mean over rows, both of which careless padding would change."""
    x = batch.rows["x"] * jax.random.bernoulli(key, 0.9, batch.rows["x"].shape)
    outputs = x @ params["w"] + params["b"][None]
    error = batch.mean(((outputs - batch.rows["y"]) ** 2).sum(-1))
    return error, jnp.square(outputs).mean(0) - 0.05, {"mean output": outputs.mean()}


def evaluate(params):
    return {"score": -abs(np.asarray(params["b"])[0] - 0.7)}


def fit(batch_size=13, loss_fn=loss_fn, optimizer=OPTIMIZER, data=DATA, params=PARAMS, **options):
    defaults = {"steps": 40, "report_every": 5, "evaluate": evaluate, "keep_best": "score"}
    stream = training.shuffled(data, batch_size)
    return training.fit(loss_fn, params, optimizer, stream, **defaults | options)


CLAUSES = "bool x[6]\nforall i in 0..3: x[i] or not x[i + 1] or x[i + 2]"


def fit_logits(circuit, **options):
    """A run whose loss takes a compiled constraint as an argument."""
    loss = jax.tree_util.Partial(semantic_loss, circuit)
    logits = np.ones(circuit.variables.num_logits, "f")
    return training.fit(loss, logits, optax.sgd(0.5), steps=10, report_every=5, **options)


def semantic_loss(circuit, logits, batch, key):
    return sof.semantic_loss(circuit, logits), None, {}


def copy_sample(parent, name="checkpoint_v1"):
    """A folder with a checkpoint from halfway through a run, as format version 1 wrote it."""
    return shutil.copytree(Path(__file__).parent / "samples" / name, parent / "run")


@contextlib.contextmanager
def start(*arguments, devices):
    """Runs this program in a process that does not outlive the block."""
    command = [sys.executable, "-m", "tests.training_problem", *map(str, arguments)]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    with subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[1]) as process:
        try:
            yield process
        finally:
            process.kill()


def main(output, checkpoint_dir, port=None, process=None):
    if port:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            num_processes=2,
            process_id=int(process),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    np.savez(output, *jax.tree.leaves(fit(checkpoint_dir=checkpoint_dir)))


if __name__ == "__main__":
    main(*sys.argv[1:])
