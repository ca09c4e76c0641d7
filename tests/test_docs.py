"""The examples in the docs, the notebooks and the studies all run, and the package is layered as the docs say."""

import ast
import re
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import nbclient
import nbformat
import pytest

import lcmdp_jax as lc
from lcmdp_jax.cli.study import read_study
from lcmdp_jax.sweeps.request import read_request

ROOT = Path(__file__).parents[1]
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text("utf-8")
]
LAYERS = """_xla core problems estimators planning construct envs contract algorithms presets simulation testing files
sweeps reports plot cli"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), names)
    plt.close("all")
    assert names["lc"] is lc


@pytest.mark.parametrize("path", sorted(ROOT.glob("experiments/notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_at_small_size_and_draws(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, 4)
    notebook.cells[1].source = 'SEEDS, EPISODES, TASKS = 2, 100, ["streaming"]'
    with warnings.catch_warnings(action="ignore"):  # Jupyter's own
        nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))


def test_the_example_studies_are_valid(tmp_path):
    (tmp_path / "docs.toml").write_text(blocks(ROOT / "docs/command-line.md", "toml")[0])
    for path in [tmp_path / "docs.toml", *ROOT.glob("experiments/studies/*.toml")]:
        study = read_study(path, {})
        request = read_request(study["algorithm"], study["cmdp"], [0], study["episodes"], study.get("grid"), False)
        request.check()
        assert request.cells


def test_the_reference_names_everything_public():
    text = (ROOT / "docs/api.md").read_text("utf-8")
    assert [
        name
        for name in [*lc.__all__, *lc.envs.__all__, *lc.plot.__all__, *lc.estimators.__all__, *lc.testing.__all__]
        if not re.search(rf"\b{name}\b", text)
    ] == []


def test_the_docs_and_notebooks_import_nothing_private():
    for path in [*PAGES, *ROOT.glob("experiments/notebooks/*.ipynb")]:
        assert not re.findall(r"(?:from|import) lcmdp_jax\.\w+|lc\._\w+", path.read_text("utf-8")), path


def test_no_learner_compiles_or_tunes():
    for path in (ROOT / "lcmdp_jax/algorithms").glob("*.py"):
        assert not re.findall(r"_xla|\bjit\b", path.read_text("utf-8")), path


def test_imports_point_one_way():
    layers, package = LAYERS.split(), ROOT / "lcmdp_jax"
    for path in package.rglob("*.py"):
        own = path.relative_to(package).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if own in layers and isinstance(node, ast.ImportFrom) and node.module.startswith("lcmdp_jax."):
                assert layers.index(node.module.split(".")[1]) <= layers.index(own), f"{path} imports {node.module}"
