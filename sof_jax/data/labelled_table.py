"""A table as a data set: columns named like the variables are labels, and the rest features."""

from collections.abc import Sequence
from pathlib import Path

from sof_jax.data.cells import read_labels
from sof_jax.data.dataset import Dataset, Rows, hold_out
from sof_jax.data.features import choose_features, read_features
from sof_jax.data.table import fold, read_table
from sof_jax.logic.variables import Variables


def read_labelled_table(
    path: Path,
    variables: Variables,
    ignored: Sequence[str] = (),
    categorical: Sequence[str] = (),
    decimal_mark: str | None = None,
) -> Dataset:
    """Reads the table and holds out its validation and test rows.

    Every variable needs a column: a misspelled one would otherwise leak in as a feature.
    """
    table = read_table(path, variables.names)
    cure = "Each variable of the rules needs a column, which may be empty."
    label_columns = table.require(variables.names, cure)
    if fold(table.cells[0, -1]) in ("total", "totals", "grand total") and (
        table.cells[0, -1] not in table.cells[0, :-1]
    ):
        raise table.bad_cell(0, len(table) - 1, "starts a row of totals. Delete that row.")
    labels = read_labels(table, variables, label_columns)
    skipped = table.require(ignored, "Check --ignore_columns.")
    if both := set(skipped) & set(label_columns):
        raise ValueError(f"{table.names[min(both)]!r} is a label, so it cannot be ignored.")
    others = sorted(set(range(len(table.names))) - {*label_columns, *skipped})
    as_categories = table.require(categorical, "Check --categorical_columns.")
    features, left_out = choose_features(table, others, as_categories, decimal_mark)
    features.sort(key=lambda feature: fold(feature.name))  # Column order never changes a result.
    inputs = read_features(table, features, decimal_mark)
    train, valid, test = hold_out(Rows.numbered(inputs, labels), 2)
    return Dataset(train, valid, test, features, left_out)
