"""The package's names load on first use, and are written out again for tools that do not run it."""

import ast
import pathlib
import subprocess
import sys

import jaxboost as jb


def test_tools_see_the_names_that_programs_get():
    tree = ast.parse(pathlib.Path(jb.__file__).read_text("utf-8"))
    block = next(statement for statement in tree.body if isinstance(statement, ast.If))
    seen = {alias.name: f"{line.module}.{alias.name}" for line in block.body for alias in line.names}
    homes = {name: f"jaxboost.{module}.{name}" for name, module in jb._HOMES.items()}
    assert seen == homes | {name: f"jaxboost.{module}" for name, module in jb._MODULES.items()}
    assert sorted(jb.__all__) == sorted(seen)


def test_serving_a_model_imports_neither_training_nor_scikit_learn():
    script = """
import sys, jaxboost as jb
assert "jax" not in sys.modules
jb.load(sys.argv[1]).predict({"grade": "low", "town": "Ely"})
assert not {"sklearn", "scipy.sparse", "narwhals", "pandas", "jaxboost.boosting"} & sys.modules.keys()
"""
    path = pathlib.Path(__file__).parent / "formats" / "version2.jaxboost"
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == 0
