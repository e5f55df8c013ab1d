"""All code in the docstrings, the README and the manual runs, and its output or assertions hold."""

import doctest
import importlib
import inspect
import pkgutil
import re
import sys
from pathlib import Path

import equinox as eqx
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from conformance import recipes
from jaxnorm import compat
from tests.frameworks import import_nnx
from tests.reference import code_blocks, thorough

pytestmark = pytest.mark.usefixtures("lenient")

ROOT = Path(__file__).parents[1]
MODULES = [
    module.name
    for module in pkgutil.walk_packages(jaxnorm.__path__, "jaxnorm.", onerror=lambda _: None)
    if "_onnx" not in module.name
]
PUBLIC = {name: getattr(jaxnorm, name) for name in jaxnorm.__all__ if name != "__version__"} | {
    f"{framework}.{name}": function
    for framework in compat.__all__
    for name, function in vars(getattr(compat, framework)).items()
    if name[0] != "_" and getattr(function, "__module__", "") == f"jaxnorm.compat.{framework}"
}
CODE = {
    str(page.relative_to(ROOT)): blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if page.name != "deployment.md"  # It needs other libraries, and runs with the tests in deployment/.
    if (blocks := code_blocks(page))
}


@pytest.mark.filterwarnings("ignore:batch_normalization:DeprecationWarning")
@pytest.mark.parametrize("name", MODULES)
@pytest.mark.thorough
def test_docstrings(name):
    if ".nnx" in name:
        import_nnx()
    module = importlib.import_module(name)
    names = {
        "jax": jax,
        "jnp": jnp,
        "np": np,
        "jaxnorm": jaxnorm,
        "flax": flax,
        "eqx": eqx,
        **{part: sys.modules[name[: name.index(part) + len(part)]] for part in name.split(".")},
    }
    with np.printoptions(precision=4, suppress=True):
        assert doctest.testmod(module, globs=names, optionflags=doctest.NORMALIZE_WHITESPACE).failed == 0


def test_every_public_function_has_an_example():
    assert [name for name, function in PUBLIC.items() if name.islower() and ">>>" not in function.__doc__] == []


def test_the_api_page_has_every_signature():
    page = " ".join((ROOT / "docs/api.md").read_text().split())
    for name, function in PUBLIC.items():
        bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
        assert f" {re.sub('[234]d$', '', name)}{inspect.Signature(bare)}" in page


@pytest.mark.parametrize("name", recipes.CASES)
def test_a_recipe_gives_what_the_real_layer_answered(name):
    assert recipes.agrees(name, recipes.recorded()[name])


def test_the_porting_page_has_just_the_recipes_that_are_run():
    rows = [line for line in (ROOT / "docs/porting.md").read_text().splitlines() if line.startswith("|")]
    listed = set(re.findall(r"`(jaxnorm\.\w+\(.*?)`", "\n".join(rows)))
    assert listed == {recipe.expression for recipe, _ in recipes.CASES.values()}


def test_help_shows_short_signatures():
    for name, function in PUBLIC.items():
        assert len(str(inspect.signature(function))) < 400, name
        assert "complex" not in str(inspect.signature(function)), name


@pytest.mark.parametrize("page", ["README.md", *thorough(*(page for page in CODE if page != "README.md"))])
def test_page(page):
    exec(compile("\n".join(CODE[page]), page, "exec"), {"__name__": "__main__"})
