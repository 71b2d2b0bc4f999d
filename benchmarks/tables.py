"""Time and peak memory of the `sof` commands as a table grows: python -m benchmarks.tables"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from absl import app, flags

from benchmarks.timing import print_table, time_process

ROWS = flags.DEFINE_list("rows", ["1000", "100000", "1000000"], "The sizes of the tables.")
STEPS = flags.DEFINE_integer("steps", 1500, "Training steps, the same for every size.")
RULES = Path(__file__).parents[1] / "examples" / "tickets_rules.txt"


def write_table(path: Path, rows: int) -> None:
    """An id, eight numbers, a category and four labels, of which a third are unknown."""
    random = np.random.default_rng(0)
    numbers = ",".join(f"x{column}" for column in range(8))
    with path.open("w", encoding="utf-8") as file:
        file.write(f"id,{numbers},plan,topic,outage,refund,urgent\n")
        for start in range(0, rows, 1000):
            for row, x in enumerate(random.normal(size=(1000, 8)).round(4).tolist(), start):
                topic = "bug" if x[0] > 0.3 else "billing" if x[1] > 0 else "question"
                outage, refund = topic == "bug" and x[2] > 0, topic == "billing" and x[3] > 0
                labels = f"{topic},{outage:d},{refund:d},{outage:d}" if row % 3 else ",,,"
                file.write(f"T-{row},{','.join(map(str, x))},plan {row % 5},{labels}\n")


def measure(folder: Path) -> Iterator[list[object]]:
    for rows in map(int, ROWS.value):
        table, run = folder / f"{rows}.csv", folder / f"run_{rows}"
        write_table(table, rows)
        commands = {
            "train": [
                f"--data={table}",
                f"--output_dir={run}",
                f"--rules={RULES}",
                f"--steps={STEPS.value}",
            ],
            "predict": [f"--data={table}", f"--model_dir={run}", f"--output={folder}/out.csv"],
            "inspect": [str(RULES), f"--check={table}"],
        }
        for name, arguments in commands.items():
            wall, cpu, memory = time_process("-m", "sof_jax.cli", name, *arguments)
            yield [
                f"{rows:,}",
                f"{table.stat().st_size / 2**20:.1f}",
                name,
                wall,
                cpu,
                memory,
            ]


def main(_: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        header = ["rows", "file, MB", "command", "wall, s", "CPU, s", "peak memory, MB"]
        print_table(header, measure(Path(folder)))


if __name__ == "__main__":
    app.run(main)
