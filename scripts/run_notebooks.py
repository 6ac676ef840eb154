"""Run notebooks in an empty folder, and store their outputs with no path of this machine.

python scripts/run_notebooks.py notebooks/*.ipynb
"""

import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

SOURCE = Path(__file__).resolve().parents[1] / "src"

for path in map(Path, sys.argv[1:]):
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        resources = {"metadata": {"path": folder}}
        NotebookClient(notebook, record_timing=False, resources=resources).execute()
    for cell in notebook.cells:
        if cell.cell_type == "code":  # other packages' warnings name the environment
            cell.outputs = [each for each in cell.outputs if "site-packages" not in str(each)]
    text = nbformat.writes(notebook).replace(f"{folder}/", "").replace(f"{SOURCE}/", "")
    path.write_text(f"{text}\n", encoding="utf-8")
