"""`python -m sof_jax.cli` is `sof`."""

from sof_jax.cli.main import run

if __name__ == "__main__":
    run()
