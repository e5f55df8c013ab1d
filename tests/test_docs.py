"""All code in the docstrings, the README and the manual runs, and its output or assertions hold."""

import doctest
import importlib
import pkgutil
from pathlib import Path

import equinox as eqx
import flax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from tests.frameworks import import_nnx
from tests.reference import code_blocks

pytestmark = pytest.mark.usefixtures("lenient")

ROOT = Path(__file__).parents[1]
MODULES = [module.name for module in pkgutil.walk_packages(jaxnorm.__path__, "jaxnorm.")]
CODE = {
    str(page.relative_to(ROOT)): blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if page.name != "deployment.md"  # It needs other libraries, and runs with the tests in deployment/.
    if (blocks := code_blocks(page))
}


@pytest.mark.filterwarnings("ignore:batch_normalization:DeprecationWarning")
@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name):
    if name.endswith("nnx"):
        import_nnx()
    module = importlib.import_module(name)
    names = {
        "jax": jax,
        "jnp": jnp,
        "np": np,
        "jaxnorm": jaxnorm,
        "flax": flax,
        "eqx": eqx,
        name.split(".")[-1]: module,
    }
    with np.printoptions(precision=4, suppress=True):
        assert doctest.testmod(module, globs=names, optionflags=doctest.NORMALIZE_WHITESPACE).failed == 0


def test_every_public_function_has_an_example():
    compat = importlib.import_module("jaxnorm.compat")
    functions = [getattr(jaxnorm, name) for name in jaxnorm.__all__ if name.islower()]
    for module in (getattr(compat, name) for name in compat.__all__):
        functions += [
            f for n, f in vars(module).items() if n[0] != "_" and getattr(f, "__module__", "") == module.__name__
        ]
    assert [function for function in functions if ">>>" not in function.__doc__] == []


@pytest.mark.parametrize("page", CODE)
def test_page(page):
    exec(compile("\n".join(CODE[page]), page, "exec"), {"__name__": "__main__"})
