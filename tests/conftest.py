import gc

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 8)
# Compiling takes most of the time. Tests of digits and of compiled programs ask for the `optimized` fixture.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
# Tracing makes many small objects, and the default of 700 has Python search them for cycles all the time.
gc.set_threshold(100_000)


def pytest_addoption(parser):
    parser.addoption(
        "--thorough", action="store_true", help="draw more examples, and run the slow tests and whole grids"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "thorough: a slow test or a further point of a grid, which only --thorough runs")
    examples = 18 if config.getoption("thorough") else 6
    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=examples,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("thorough"):
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]


@pytest.fixture(scope="module")
def optimized():
    """Programs as users get them, with vectorised sums and fused multiply-adds."""
    jax.clear_caches()
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def x64():
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", before)


@pytest.fixture
def lenient():
    """JAX's default promotion rules, for code that is not ours."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
