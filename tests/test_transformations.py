"""The objectives under JAX's transformations, on accelerators' compilers and on many devices."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import sof_jax as sof
from tests import cases, oracle

NAMES = tuple(oracle.OBJECTIVES)
ROWS = 8


def logits_for(world, *batch_shape, seed=0):
    shape = (*batch_shape, world.variables.num_logits)
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("world", ["stack", "chain", *cases.if_exhaustive("circuit", "given")])
def test_vmap_and_jvp(world):
    world = cases.WORLDS[world]()
    x, tangent = (logits_for(world, 2, cases.BATCH, seed=seed) for seed in range(2))
    names = ("fisher_rao", "kl")

    def evaluate(x):
        return cases.objectives(names, sof.condition(x, world.c), -x)

    def expected(x):
        p, q = (oracle.independent(world.variables, each) for each in (x, -x))
        return oracle.objectives(names, world.restrict(p), world.unpadded(q)).swapaxes(0, 1)

    values, slopes = jax.jit(jax.vmap(lambda x, t: jax.jvp(evaluate, (x,), (t,))))(x, tangent)
    cases.assert_close(values, expected(x))
    cases.assert_close(slopes, oracle.jacobian(lambda t: expected(x + t * tangent), 0.0))


def test_vmap_over_the_evidence():
    world = cases.circuit()
    x, values = logits_for(world, cases.BATCH), np.array([0, 1, 2])

    def one(x, value):
        return sof.kl(world.c.clamp(jnp.full(4, value), np.arange(4) == 2), x)

    p = oracle.normalized(
        1.0 * world.mask * (oracle.space(world.variables)[:, 2] == values[:, None])
    )
    expected = oracle.kl(p, oracle.independent(world.variables, x))
    cases.assert_close(jax.jit(jax.vmap(one))(x, values), expected)


@pytest.mark.parametrize(
    ("world", "target", "f"),
    [
        *((world, "constraint", "logits") for world in cases.WORLDS),
        ("circuit", "conditioned", "conditioned_mixture"),
        ("circuit", "weighted", "joint"),
    ],
)
def test_objectives_and_gradients_lower_for_accelerators(world, target, f):
    world, target, f = cases.WORLDS[world](), cases.KINDS[target], cases.KINDS[f]

    def total(x, y):
        return cases.objectives(NAMES, target.build(world, x), f.build(world, y)).sum()

    export = jax.export.export(
        jax.jit(jax.value_and_grad(total, (0, 1))), platforms=["tpu", "cuda"]
    )
    module = export(target.parameters(world, 0), f.parameters(world, 1)).mlir_module()
    assert not re.search(r"f64>|callback", module)
    dots = re.findall(r"stablehlo\.dot_general.*", module)
    assert all("HIGHEST" in dot for dot in dots)


def every_path(logits, teacher, labels):
    """Each objective on a bare circuit, then one of each other way to a value."""
    c = cases.circuit().c
    known = c.clamp(labels, labels == 1)
    mixture = sof.Mixture(
        logits[:, :2], sof.Independent(c.variables, jnp.stack([logits, teacher], 1))
    )
    prior = sof.Weighted(c.variables, [[0, 1, 0, 1], [1, 0, 0, 2]], [1, 3])
    return (
        cases.objectives(NAMES, c, logits).sum(0)
        + sof.kl(sof.condition(teacher, known), logits)
        + sof.fisher_rao(known, mixture)
        + sof.kl(prior, sof.Joint(c.variables, jnp.tile(logits[:, :6], (1, 4))))
    )


def value_and_gradients(function):
    def evaluate(logits, teacher, labels):
        values, pullback = jax.vjp(lambda *x: function(*x, labels), logits, teacher)
        return values, pullback(jnp.ones_like(values))

    return evaluate


@pytest.fixture(scope="module")
def unsharded():
    labels = np.eye(4, dtype=int)[np.arange(ROWS) % 4]
    inputs = (*(logits_for(cases.circuit(), ROWS, seed=seed) for seed in range(2)), labels)
    return inputs, jax.jit(value_and_gradients(every_path))(*inputs)


@pytest.mark.parametrize("style", ["automatic", "explicit", "shard_map"])
def test_sharded_batches(style, unsharded):
    inputs, expected = unsharded
    axis_type = AxisType.Auto if style == "automatic" else AxisType.Explicit
    mesh = jax.make_mesh((ROWS,), ("data",), (axis_type,))
    evaluate = value_and_gradients(every_path)
    if style == "shard_map":
        evaluate = jax.shard_map(evaluate, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    with jax.set_mesh(mesh):
        actual = jax.jit(evaluate)(*jax.device_put(inputs, NamedSharding(mesh, P("data"))))
    assert not actual[0].sharding.is_fully_replicated
    chex.assert_trees_all_close(*jax.device_get((actual, expected)), atol=1e-5)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_pool_gathers_a_sharded_batch(axis_type):
    world, mesh = cases.circuit(), jax.make_mesh((ROWS,), ("data",), (axis_type,))
    logits, weights = logits_for(world, ROWS), np.arange(ROWS, dtype=np.float32)
    names = ("kl", "l2", "semantic_loss")

    def evaluate(logits, weights):
        f = sof.pool(sof.Independent(world.variables, logits), weights)
        return cases.objectives(names, world.c, f).sum()

    def expected(logits):
        q = oracle.normalized(weights @ oracle.independent(world.variables, logits))
        return oracle.objectives(names, oracle.normalized(1.0 * world.mask), q).sum()

    with jax.set_mesh(mesh):
        inputs = jax.device_put((logits, weights), NamedSharding(mesh, P("data")))
        value, gradient = jax.jit(jax.value_and_grad(evaluate))(*inputs)
    cases.assert_close(value, expected(logits))
    cases.assert_close(gradient, oracle.jacobian(expected, logits))


def test_new_values_and_new_formulas_do_not_compile_again(caplog):
    stacked, x = cases.stack().c, logits_for(cases.circuit(), cases.BATCH)

    def eager_calls(shift):
        chosen = stacked[(np.arange(cases.BATCH) + shift) % 3]
        known = chosen.clamp(np.full((cases.BATCH, 4), shift), np.eye(cases.BATCH, 4, shift))
        return sof.wmc(known, x + shift), sof.condition(x + shift, chosen).mode()

    with jax.log_compiles():
        eager_calls(0)
        assert "Compiling" in caplog.text
        caplog.clear()
        eager_calls(1)
    assert "Compiling" not in caplog.text
