"""Packaging. Run-time dependencies are stated in requirements.txt."""

from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent

setup(
    name="sof_jax",
    version="0.1.0",
    description="Train neural networks under logical constraints, in JAX.",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=find_packages(include=["sof_jax*"]),
    package_data={"": ["py.typed", "*.lark", "*.npz", "*.txt"]},
    install_requires=(ROOT / "requirements.txt").read_text(encoding="utf-8").splitlines(),
    extras_require={
        "dev": [
            "build",
            "hypothesis",
            "import-linter",
            "ipykernel",
            "mypy",
            "nbclient",
            "pyganak",
            "pytest",
            "pytest-xdist",
            "ruff",
            "scikit-learn",
            "seqeval",
        ],
        "benchmarks": ["cooper-optim", "klaycircuits", "torch"],
    },
    entry_points={"console_scripts": ["sof = sof_jax.cli.main:run"]},
)
