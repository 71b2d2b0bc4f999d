"""The hierarchical multi-label benchmarks, in the ARFF files that C-HMCNN's authors publish."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from experiments import multilabel
from experiments.multilabel import Rows

PUBLISHED = {
    "cellcycle_FUN": 0.255,
    "derisi_FUN": 0.195,
    "eisen_FUN": 0.306,
    "gasch1_FUN": 0.286,
    "Enron_corr": 0.756,
    "cellcycle_GO": 0.413,
}
"""C-HMCNN's AU(PRC) on each data set."""

_UNSCORED = {"root", "GO0003674", "GO0005575", "GO0008150"}


class Benchmark(NamedTuple):
    """Features are standardised unless binary, and labels include their ancestors."""

    names: list[str]
    edges: np.ndarray  # [edges, 2]: the columns of a child and of its parent
    train: Rows
    valid: Rows
    test: Rows


def load(folder: Path, name: str) -> Benchmark:
    """Enron has no validation file: every fifth training row serves."""
    is_graph = name.endswith("_GO")
    if (joined := folder / f"{name}_trainvalid.arff").exists():
        names, edges, known = _read(joined, is_graph)
        held_out = np.arange(len(known.labels)) % 5 == 0
        test = _read(folder / f"{name}_test.arff", is_graph)[2]
        splits = [known.take(~held_out), known.take(held_out), test]
    else:
        files = [_read(folder / f"{name}.{s}.arff", is_graph) for s in ("train", "valid", "test")]
        (names, edges, _), splits = files[0], [rows for _, _, rows in files]
    mean, deviation = np.nanmean(splits[0].features, 0), np.nanstd(splits[0].features, 0)
    is_binary = np.isin(splits[0].features, (0, 1)).all(0)  # Scaling would magnify rare words.
    mean, scale = np.where(is_binary, 0, mean), np.where(is_binary | (deviation == 0), 1, deviation)
    splits = [Rows(np.nan_to_num((x - mean) / scale), labels) for x, labels in splits]
    return Benchmark(names, edges, *splits)


def _read(path: Path, is_graph: bool) -> tuple[list[str], np.ndarray, Rows]:
    """A graph's header lists `parent/child` edges, and a tree's lists paths `a/b/c`."""
    lines = [line for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    header = [line for line in lines if line.startswith("@") and " hierarchical " in line]
    if len(header) != 1:
        raise ValueError(f"{path} must have one attribute of the type `hierarchical`.")
    parts = [(entry, *entry.rpartition("/")) for entry in header[0].split()[-1].split(",")]
    edges = [(last if is_graph else entry, first or "root") for entry, first, _, last in parts]
    above = multilabel.ancestors(edges)
    names = sorted(above.keys() - _UNSCORED)
    column = {name: position for position, name in enumerate(names)}
    scored = [(column[child], column[parent]) for child, parent in edges if parent in column]

    cells = [line.replace("?", "nan").split(",") for line in lines if line[0] not in "@%"]
    labels = [set().union(*(above[name] for name in row[-1].strip().split("@"))) for row in cells]
    features = np.array([row[:-1] for row in cells], np.float32)
    return names, np.unique(scored, axis=0), Rows(features, multilabel.indicators(labels, names))
