"""Runs every speed benchmark, each in a process of its own. Flags go to `benchmarks.circuits`."""

import subprocess
import sys

NAMES = (
    "operations",
    "circuits",
    "compiling",
    "chains",
    "regions",
    "primal_dual",
    "training_step",
    "tables",
)

if __name__ == "__main__":
    for name in NAMES:
        print(f"\n# {name}", flush=True)
        flags = sys.argv[1:] if name == "circuits" else []
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *flags], check=True)
