"""From a table's other columns to the numbers that a network reads."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from sof_jax.data.cells import MISSING, Numbers, factorize
from sof_jax.data.table import Table, fold

MAX_CATEGORIES = 256
MAX_FEATURE_VALUES = 1_000_000_000
LARGEST_NUMBER = 1e30

_ID_NAME = re.compile(r"(.*[ _.-])?(id|index)|row|no\.?|#|unnamed: 0")
_QUANTITY = re.compile(r"[(+-]?[$\u20ac\u00a3\u00a5]? ?-?\d[\d.,]* ?[^\d\s]{0,6}")


class Feature(NamedTuple):
    """One column. A number gives one input, a category one for each of its common values."""

    name: str
    categories: Sequence[str] | None = None
    has_gaps: bool = False  # A number's second input, which says that it is missing.

    @property
    def width(self) -> int:
        return 1 + self.has_gaps if self.categories is None else len(self.categories)


def choose_features(
    table: Table, columns: Sequence[int], categorical: Collection[int], decimal_mark: str | None
) -> tuple[list[Feature], dict[str, str]]:
    """How to read each of `columns`, and the reason for each that is left out."""
    numbers = Numbers(table, decimal_mark)
    features, left_out = [], {}
    for column in columns:
        name = table.names[column]
        choice = _choose(table, numbers, column, column in categorical) if name else "no name"
        if isinstance(choice, Feature):
            features.append(choice)
        else:
            left_out[name or f"column {column + 1}"] = choice
    if not features:
        raise ValueError(f"{table.path} has no column of numbers or categories to predict from.")
    return features, left_out


def read_features(
    table: Table, features: Sequence[Feature], decimal_mark: str | None, dtype: type = np.float32
) -> np.ndarray:
    """`[rows, inputs]`, with NaN for missing numbers. A rare or new category sets no input."""
    names = [feature.name for feature in features]
    columns = table.require(names, "The model was trained with it as a feature.")
    ends = np.cumsum([0, *(feature.width for feature in features)])
    if len(table) * ends[-1] > MAX_FEATURE_VALUES:
        raise ValueError(
            f"{table.path} gives {len(table):,} rows of {ends[-1]:,} inputs, past the limit of "
            f"{MAX_FEATURE_VALUES:,} values. Use fewer rows, or fewer columns of categories."
        )
    numbers = Numbers(table, decimal_mark)
    inputs = np.zeros((len(table), ends[-1]), dtype)
    for feature, column, start in zip(features, columns, ends, strict=False):
        if feature.categories is None:
            inputs[:, start] = values = _checked(table, column, *numbers.read(column))
            if feature.has_gaps:
                inputs[:, start + 1] = np.isnan(values)
        else:
            places = {category: place for place, category in enumerate(feature.categories)}
            distinct, codes = factorize(table.cells[column].tolist())
            chosen = np.array([places.get(_category(cell), -1) for cell in distinct])[codes]
            inputs[chosen >= 0, start + chosen[chosen >= 0]] = 1
    return inputs


def count_unseen(features: Sequence[Feature], inputs: np.ndarray) -> dict[str, int]:
    """How many rows hold a value that training never showed: a new category, or a first gap."""
    blocks = np.split(inputs, np.cumsum([feature.width for feature in features])[:-1], axis=1)
    counts = {
        feature.name: (~block.any(1) if feature.categories else np.isnan(block[:, 0])).sum()
        for feature, block in zip(features, blocks, strict=True)
        if not feature.has_gaps
    }
    return {name: int(count) for name, count in counts.items() if count}


def _choose(table: Table, numbers: Numbers, column: int, categorical: bool) -> Feature | str:
    """The column as a feature, or why it is none."""
    name = table.names[column]
    if not categorical:
        values, text_rows = numbers.read(column)
        present = values[~np.isnan(values)]
        if len(present) > len(text_rows):
            _checked(table, column, values, text_rows, f", or pass --categorical_columns={name!r}")
            is_id = _ID_NAME.fullmatch(fold(name)) and not (present % 1).any()
            if is_id and len(np.unique(present)) == len(present):
                return "an id"
            return Feature(name, has_gaps=len(present) < len(values))
    cells = table.cells[column].tolist()
    counts: Counter[str] = Counter()
    for cell, count in Counter(cells).items():
        counts[_category(cell)] += count
    filled = [category for category in counts if category not in MISSING]
    if not categorical and len(filled) > 12 and all(map(_QUANTITY.fullmatch, filled)):
        cure = f"Write the numbers alone, or pass --categorical_columns={name!r}."
        raise table.bad_cell(column, text_rows[0], f"is not a plain number. {cure}")
    common = [category for category, count in counts.most_common(MAX_CATEGORIES) if count > 1]
    if not any(common):
        return "no value repeats" if filled else "empty"
    return Feature(name, sorted(common)) if len(counts) > 1 else "one value throughout"


def _category(cell: str) -> str:
    return fold(cell).removesuffix(".")


def _checked(
    table: Table, column: int, values: np.ndarray, text_rows: np.ndarray, other_cure: str = ""
) -> np.ndarray:
    if len(text_rows):
        problem = f"stands in a column of numbers. Correct it, leave it empty{other_cure}."
        raise table.bad_cell(column, text_rows[0], problem)
    if (huge := np.flatnonzero(np.abs(values) > LARGEST_NUMBER)).size:
        problem = f"is past the limit of {LARGEST_NUMBER:g}. Rescale it, or leave it empty."
        raise table.bad_cell(column, huge[0], problem)
    return values
