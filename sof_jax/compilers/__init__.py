"""From formulas and circuit files to plain tables. Host code: nothing here imports JAX."""
