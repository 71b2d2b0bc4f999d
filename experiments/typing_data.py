"""Freebase entities from FB15k, typed in TypeNet's hierarchy."""

import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from experiments import multilabel
from experiments.multilabel import Rows

MIN_FEATURE_COUNT = 5


class Entities(NamedTuple):
    types: list[str]
    implications: np.ndarray  # [pairs, 2]: the columns of a type and of an ancestor
    rows: Rows  # Labels as Freebase gives them, often without their ancestors.

    def propagate(self, scores: np.ndarray) -> np.ndarray:
        """Raises each type to its best descendant. On labels, this adds the ancestors."""
        raised = scores.copy()
        for child, ancestor in self.implications:
            raised[:, ancestor] = np.maximum(raised[:, ancestor], scores[:, child])
        return raised


def load(data_dir: Path) -> Entities:
    """The entities that have a TypeNet type and a relation, described by relations and name."""
    links = [line for line in _words(data_dir / "typenet/typenet_structure.txt") if line]
    above = multilabel.ancestors((child, parent) for child, _, parent in links)

    folder = data_dir / "fb15k_types"
    entity = {number: mid for mid, number in _words(folder / "entity2id.txt")[1:]}
    features = defaultdict(set)
    for file_name in ("valid2id.txt", "test2id.txt"):  # Splits for link prediction, not for us.
        for head, tail, relation in _words(folder / file_name)[1:]:
            features[entity[head]].add(f"head of {relation}")
            features[entity[tail]].add(f"tail of {relation}")
    labels = {
        mid: known
        for mid, *types in _words(folder / "entity2type.txt")
        if mid in features and (known := {f"/{name}" for name in types} & above.keys())
    }
    for mid, *name in _words(folder / "FB15k_mid2name.txt"):
        features[mid].update(re.findall(r"[^\W_]+", " ".join(name).lower()))

    closed = {ancestor for each in labels.values() for name in each for ancestor in above[name]}
    types = sorted(name for name in closed if name.startswith("/"))  # The others are WordNet's.
    is_above = multilabel.indicators([above[name] - {name} for name in types], types)
    described = [features[mid] for mid in labels]
    counts = Counter(feature for each in described for feature in each)
    vocabulary = sorted(name for name, count in counts.items() if count >= MIN_FEATURE_COUNT)
    rows = Rows(
        multilabel.indicators(described, vocabulary),
        multilabel.indicators(list(labels.values()), types),
    )
    return Entities(types, np.argwhere(is_above), rows)


def _words(path: Path) -> list[list[str]]:
    return [line.split() for line in path.read_text(encoding="utf-8-sig").splitlines()]
