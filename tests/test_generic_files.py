"""Generic code knows no model: it asks the model, or the registry."""

import ast

import pytest

from zipfact.inference import registry

from support import ROOT

PARTICULAR = {kind.__name__ for kind in registry.models_by_name().values()}
PARTICULAR |= {"Custom", "ProgramModel", "CompiledModel", "Blend"}
# Each of these is about one model or a few, or is the registry.
OF_A_MODEL = (
    *(f"inference/{name}" for name in ("registry", "updates/", "stack/", "custom/", "compiler/", "export/responses")),
    *(f"inference/cold_start/{name}" for name in ("of_programs", "poisson_users")),
    *(f"src/zipfact/serving/{name}" for name in ("stacked", "regression", "user_types")),
    *(f"src/zipfact/{name}" for name in ("cli/stacking", "cli/demo", "single_cell/", "sklearn")),
)


def models_in(source):
    """Those that it imports or reaches as attributes, but for the type checker. Observations have a Hurdle too."""
    tree, found = ast.parse(source), set()
    tree.body = [one for one in tree.body if not ast.unparse(one).startswith("if TYPE_CHECKING")]
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module != "zipfact.models.core.observations":
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.Attribute):
            found.add(node.attr)
    return found & PARTICULAR


def test_no_generic_file_imports_a_model():
    paths = [path for folder in ("inference", "src", "models/core") for path in (ROOT / folder).rglob("*.py")]
    generic = [path for path in paths if not path.relative_to(ROOT).as_posix().startswith(OF_A_MODEL)]
    assert len(generic) > 100
    assert {path: found for path in generic if (found := models_in(path.read_text(encoding="utf-8")))} == {}


@pytest.mark.parametrize("source", ["def f():\n    from zipfact.models import Stack", "isinstance(m, zf.models.Stack)"])
def test_that_search_finds_one(source):
    assert models_in(source) == {"Stack"}


def test_every_row_of_the_registry_is_of_a_model_and_names_code_that_exists():
    tables = [table for table in vars(registry).values() if isinstance(table, registry.Named)]
    assert {name for table in tables for name in table} <= PARTICULAR
    assert all(value for table in (*tables, *registry.ZOO.values()) for value in table.values())


def test_a_users_own_class_does_not_take_the_row_of_its_namesake():
    assert registry.row_of(registry.FITTERS, type("Stack", (), {})()) is None
    assert registry.row_of(registry.FITTERS, type("Mine", (registry.Stack,), {})()) is registry.FITTERS["Stack"]
