"""Compares the methods of `sof train` on validation rows, to choose its default.

    python -m benchmarks.defaults --data_dir=DIR    # DIR/hmc holds C-HMCNN's ARFF files

No test row is read. Each run has every other setting at the command's default.
"""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

import sof_jax as sof
from experiments import hierarchy_data, multilabel, reporting
from sof_jax.cli import options, recipe
from sof_jax.data import built_in
from sof_jax.data.dataset import Dataset, Rows

DIGITS_VALIDATION_ROWS = 400


@dataclasses.dataclass(frozen=True)
class Settings(reporting.Settings):
    name = "defaults"
    tasks: tuple[str, ...] = reporting.flag(
        ("digits", "Enron_corr:0.2", "Enron_corr:1", "eisen_FUN:0.2", "eisen_FUN:1"),
        "digits, or a hierarchy and the share of its training rows that keep their labels.",
    )
    methods: tuple[str, ...] = reporting.flag(
        ("none", "semantic_loss", "fisher_rao", "pooled_kl", "primal_dual"),
        "Objectives, primal_dual, or none for the labels alone.",
    )


def digits(seeds: range) -> tuple[Any, list[tuple[Dataset, Rows]]]:
    """Some of the unlabelled images are set aside, and scored with their true labels."""
    rules, splits = sof.read(built_in.rules_path("digits")), []
    truth = built_in.read_built_in("digits", rules.variables, 10**6, 0).train
    for seed in seeds:
        data = built_in.read_built_in("digits", rules.variables, None, seed)
        scored = np.zeros(truth.size, bool)
        scored[np.flatnonzero(~data.train.known.any(1))[:DIGITS_VALIDATION_ROWS]] = True
        splits.append(
            (dataclasses.replace(data, train=data.train.take(~scored)), truth.take(scored))
        )
    return rules, splits


def hierarchy(folder: Path, task: str, seeds: range) -> tuple[Any, list[tuple[Dataset, Rows]]]:
    name, _, share = task.partition(":")
    names, edges, *parts, _ = hierarchy_data.load(folder, name)
    train, valid = (Rows.numbered(x, labels.astype(np.int32)) for x, labels in parts)
    count, splits = round(float(share or 1) * train.size), []
    for seed in seeds:
        kept = np.random.default_rng(seed).permutation(train.size)[:count]
        splits.append((Dataset(train.keep_labels(kept), valid, valid.take(slice(0))), valid))
    return multilabel.pair_rules("{} -> {}", edges, names), splits


def measure(
    method: str, rules: Any, circuit: Any, data: Dataset, scored: Rows, seed: int, quick: bool
) -> dict[str, float]:
    flag: dict[str, Any] = {"objective" if method in options.OBJECTIVES else "method": method}
    plan = recipe.Recipe.of(
        options.Train(**flag, steps=20 if quick else None), rules, circuit, data
    )
    model, _ = recipe.train(plan, rules, circuit, data, seed, progress=None)
    labels, probabilities, raw = model.predict(scored.inputs)
    truth = scored.labels
    return {
        "all right, raw": (raw == truth).all(1).mean(),
        "all right": (labels == truth).all(1).mean(),
        "F1": 2 * (labels & truth).sum() / (labels.sum() + truth.sum()),
        "AU(PRC)": multilabel.average_precision(probabilities, truth > 0),
        "raw rows that break a rule": rules.broken(raw).any(1).mean(),
    }


def main(settings: Settings) -> dict[str, Any]:
    results: dict[str, Any] = {}
    rows, seeds = [], settings.seed_range
    for task in settings.tasks:
        folder = Path(settings.data_dir, "hmc")
        rules, splits = digits(seeds) if task == "digits" else hierarchy(folder, task, seeds)
        circuit = sof.compile(rules)
        for method in settings.methods:
            if method == "pooled_kl" and circuit.listing() is None:
                continue
            runs = [measure(method, rules, circuit, *splits[s], s, settings.quick) for s in seeds]
            scores = {key: [run[key] for run in runs] for key in runs[0]}
            results.setdefault(task, {})[method] = scores
            rows.append(
                [task, method, *(reporting.mean_and_spread(v, ".1f", 100) for v in scores.values())]
            )
            print(*rows[-1], sep=" | ", flush=True)
            settings.write_json(results)
    settings.report(results, reporting.table(["task", "method", *scores], rows))
    return results


if __name__ == "__main__":
    reporting.run(main, Settings)
