"""How `sof train` trains: the network, its losses and its optimiser.

Each loss is divided by its value at zero logits. So the objective's weight and the multipliers
mean the same for any scale of the label loss, any number of labels and any objective.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import Partial

import sof_jax as sof
from sof_jax import models, training
from sof_jax.cli import checking, options
from sof_jax.cli.blocks import by_rows
from sof_jax.cli.classifier import Classifier, Scale, network
from sof_jax.constraints import weights as slots
from sof_jax.constraints.base import Constraint
from sof_jax.data.dataset import Dataset, Rows
from sof_jax.logic.rules import Rules
from sof_jax.logic.variables import NO_VALUE, Variables

DROPOUT, INPUT_DROPOUT, WEIGHT_DECAY = 0.3, 0.1, 0.1
MANY_INPUTS = 32
"""Of fewer inputs none is dropped, as no other is likely to stand in for it."""
MIN_STEPS, MAX_STEPS, EPOCHS = 1_500, 20_000, 20
RAMP = 0.2
"""The share of the steps over which the objective's weight rises from 0: labels lead."""
WARMUP = 0.15
"""The share of the steps before the multipliers first move."""


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that decides a run, but for the data, the rules and the seed."""

    method: str  # "objective", "primal_dual" or "none"
    objective: str
    weight: float
    logic: str
    steps: int
    batch_size: int
    learning_rate: float
    hidden: tuple[int, ...]

    @classmethod
    def of(
        cls, chosen: options.Train, rules: Rules, circuit: Constraint | None, data: Dataset
    ) -> "Recipe":
        """Settles what the flags leave open, as `benchmarks.defaults` found best."""
        listing = None if circuit is None else circuit.listing()
        can_pool = listing is not None and np.sum(listing.is_model) <= data.train.known.all(1).sum()
        method, objective = chosen.implied_method, chosen.objective
        if method == "auto":
            method = "objective" if can_pool or len(rules.hidden) else "primal_dual"
        if objective == "auto":
            objective = "pooled_kl" if can_pool else "semantic_loss"
        steps = EPOCHS * data.train.known.any(1).sum() // chosen.batch_size
        return cls(
            method,
            objective,
            chosen.weight,
            chosen.logic,
            chosen.steps or int(np.clip(steps, MIN_STEPS, MAX_STEPS)),
            chosen.batch_size,
            chosen.learning_rate,
            (chosen.width, chosen.width),
        )


class _Step(NamedTuple):
    labelled: training.Batch  # Of inputs and labels.
    ruled: training.Batch | None  # Of inputs, and the labels that the objective must agree with.
    progress: Any  # From 0 to 1.


def train(
    recipe: Recipe,
    rules: Rules,
    circuit: Constraint | None,
    data: Dataset,
    seed: int,
    **fit_options: Any,
) -> tuple[Classifier, dict[str, np.ndarray]]:
    """The classifier that did best on the validation rows, if there are any, and the history."""
    variables, scale = rules.variables, Scale.fit(data.train.inputs)
    labelled = data.train.labelled()
    loss_fn, optimizer = _build(recipe, rules)
    typical = labelled.labels[np.linspace(0, labelled.size - 1, 256).astype(int)]
    target: Any = circuit if recipe.method == "objective" else None
    if target is not None and recipe.objective == "pooled_kl":
        target = _label_frequencies(target, labelled)
    units = _units(recipe.objective, variables, target, typical)
    params = _start(recipe.hidden, scale.mean.size, seed, _prior_logits(variables, labelled))

    def evaluate(params: Any) -> dict[str, float]:
        if not data.valid.size:
            return {}
        errors = functools.partial(_squared_errors, recipe.hidden, variables, params, scale)
        return {"validation": -by_rows(errors, data.valid.inputs, data.valid.labels).mean()}

    result = training.fit(
        Partial(loss_fn, scale, target, units),
        params,
        optimizer,
        _stream(recipe, target, data.train, labelled, seed),
        steps=recipe.steps,
        seed=seed,
        evaluate=evaluate,
        keep_best="validation" if data.valid.size else None,
        **fit_options,
    )
    params = jax.device_get(result.params)
    return Classifier(rules, circuit, data.features, scale, recipe.hidden, params), result.history


def label_loss(variables: Variables, logits: Array, labels: Array) -> Array:
    """The negative log-probability of each row's known labels."""
    return -slots.score(variables, slots.log_probs(variables, logits), labels)


def _label_frequencies(circuit: Constraint, rows: Rows) -> Any:
    """The valid labellings as often as the rows show them, with one more row shared among all."""
    listing: Any = jax.device_get(circuit.listing())
    labellings = listing.assignments[listing.is_model]
    seen = Counter(row.tobytes() for row in rows.labels)
    counts = np.array([seen[each.tobytes()] for each in labellings]) + 1 / len(labellings)
    return sof.Weighted(circuit.variables, labellings, counts / counts.sum())


def _objective(name: str, target: Any, logits: Array, weights: Array) -> Array:
    if name == "pooled_kl":
        return sof.kl(target, sof.pool(sof.Independent(target.variables, logits), weights))
    values = getattr(sof, name)(target, logits)
    return jnp.average(1 - values if name == "wmc" else values, weights=weights)


@functools.lru_cache(maxsize=8)  # The same objects again save a compile for each further seed.
def _build(recipe: Recipe, rules: Rules) -> tuple[Callable[..., Any], Any]:
    variables = rules.variables

    def loss_fn(
        scale: Scale, target: Any, units: Array, params: Any, step: _Step, key: Array
    ) -> tuple[Array, Array | None, dict[str, Array]]:
        input_dropout = INPUT_DROPOUT if scale.mean.size >= MANY_INPUTS else 0
        model = models.MLP(recipe.hidden, variables.num_logits, DROPOUT, input_dropout)
        inputs, labels = step.labelled.rows
        logits: Any = model.apply(params, scale.apply(inputs), key)
        task = step.labelled.mean(label_loss(variables, logits, labels)) / units[0]
        metrics = {"label_loss": task}
        if step.ruled is None:
            return task, None, metrics
        inputs, labels = step.ruled.rows
        logits = model.apply(params, scale.apply(inputs), jax.random.fold_in(key, 1 << 16))
        if recipe.method == "primal_dual":
            return task, step.ruled.mean(sof.violations(rules, logits, recipe.logic)), metrics
        target = target if labels is None else target.clamp(labels, labels != NO_VALUE)
        term = _objective(recipe.objective, target, logits, step.ruled.weights) / units[1]
        weight = recipe.weight * jnp.minimum(step.progress / RAMP, 1)
        return task + weight * term, None, {**metrics, "objective": term}

    rate = optax.cosine_decay_schedule(recipe.learning_rate, recipe.steps, alpha=0.05)
    optimizer = optax.adamw(rate, weight_decay=WEIGHT_DECAY)
    if recipe.method == "primal_dual":
        optimizer = sof.primal_dual(optimizer, len(rules), warmup=int(WARMUP * recipe.steps))
    return loss_fn, optimizer


def _stream(recipe: Recipe, target: Any, rows: Rows, labelled: Rows, seed: int) -> training.Stream:
    """Labelled rows for the label loss and, for the rules, rows of every kind."""

    def batches(source: Rows, labels: np.ndarray | None, size: int, seed: int) -> training.Stream:
        count = -(-source.size // size)  # Even batches, so that no epoch ends in a tiny one.
        size = min(size, 8 * -(-source.size // (8 * count)))  # Devices often come in eights.
        return training.shuffled((source.inputs, labels), size, seed)

    first = batches(labelled, labelled.labels, recipe.batch_size, seed)
    if recipe.method == "none":
        return lambda step: _Step(first(step), None, np.float32(0))
    evidence = None
    if isinstance(target, Constraint):
        partly = np.asarray(rows.known.any(1) & ~rows.known.all(1))
        if partly.any():
            partly[partly] = checking.can_hold(target, rows.labels[partly])
            evidence = np.where(partly[:, None], rows.labels, NO_VALUE)
    second = batches(rows, evidence, 2 * recipe.batch_size, seed + 1)
    return lambda step: _Step(first(step), second(step), np.float32(step / recipe.steps))


def _prior_logits(variables: Variables, rows: Rows) -> np.ndarray:
    """The logits that give each value its frequency among the known labels."""
    logits = []
    for labels, domain in zip(rows.labels.T, variables.domains, strict=True):
        counts = np.bincount(labels[labels != NO_VALUE] - domain.low, minlength=domain.size)
        weights = np.log(counts + 1)
        logits.append(np.diff(weights) if domain.kind == "bool" else weights - weights.max())
    return np.concatenate(logits, dtype=np.float32)


@jax.jit(static_argnames=["hidden", "num_inputs"])
def _start(hidden: tuple[int, ...], num_inputs: int, seed: int, bias: Array) -> Any:
    model = models.MLP(hidden, len(bias), output_bias=lambda *_: bias)
    return model.init(jax.random.key(seed), jnp.zeros((1, num_inputs)))


@jax.jit(static_argnames=["objective", "variables"])
def _units(objective: str, variables: Variables, target: Any, labels: Array) -> Array:
    """The label loss and the objective at zero logits."""
    zeros = jnp.zeros((len(labels), variables.num_logits))
    task = label_loss(variables, zeros, labels).mean()
    term = 1 if target is None else _objective(objective, target, zeros[:1], jnp.ones(1))
    return jnp.stack([jnp.where(task > 0, task, 1), jnp.maximum(term, 0.1)])


@jax.jit(static_argnames=["hidden", "variables"])
def _squared_errors(
    hidden: tuple[int, ...],
    variables: Variables,
    params: Any,
    scale: Scale,
    inputs: Array,
    labels: Array,
) -> Array:
    """Each row's Brier score on its known labels, which few confident mistakes cannot sway."""
    logits = network(hidden, variables, params, scale, inputs)
    errors = jnp.exp(slots.log_probs(variables, logits)) - slots.indicators(variables, labels)
    return jnp.where(slots.spread(variables, labels != NO_VALUE), errors**2, 0).sum(-1)
