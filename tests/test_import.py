"""Importing the library is light, and leaves JAX as it was."""

import subprocess
import sys

SCRIPT = """
import sys
import jax
from jax._src import xla_bridge

settings = dict(jax.config.values)
import sof_jax

assert dict(jax.config.values).items() >= settings.items()
assert not xla_bridge.backends_are_initialized()
heavy = {"flax", "tensorflow_datasets", "z3", "matplotlib", "pysdd", "flint", "orbax", "duckdb"}
assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
"""


def test_import_has_no_side_effects():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
