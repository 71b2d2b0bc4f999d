from pathlib import Path

import nbclient
import nbformat

ROOT = Path(__file__).parent.parent


def test_the_tour_is_stored_without_outputs_and_runs_with_pictures():
    notebook = nbformat.read(ROOT / "notebooks" / "tour.ipynb", as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in code)

    nbclient.execute(notebook, cwd=ROOT, timeout=None, startup_timeout=600)
    outputs = [output for cell in code for output in cell.outputs]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 5
    printed = "".join(output.get("text", "") for output in outputs)
    assert "288 grids" in printed
    assert "area 0.785398" in printed
