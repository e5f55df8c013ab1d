"""Each trick of the CPU tuning has a bound here, on the compiled program, that fails without it."""

import dataclasses
import re
from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from benchmarks import hlo
from jaxnorm.layers import equinox

pytestmark = pytest.mark.usefixtures("optimized")
with_barriers = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="Earlier JAX drops barriers before it fuses.")


@dataclasses.dataclass
class Program:
    """Sizes are in float32 arrays of the shape of x."""

    kernels: int  # But for the steps that JAX 0.7 cuts each long sum into.
    loops: list[hlo.Kernel]  # The kernels that read or write a large array.
    passes: float
    temporaries: float
    reductions: int

    @property
    def operations(self):
        return [operation for loop in self.loops for operation in loop.operations]

    @property
    def shortest_row(self):
        return min(loop.shape[-1] for loop in self.loops)


def compiled(function, shape, dtype="float32", *, backward=True):
    def both_ways(x, dy):
        y, pullback = jax.vjp(function, x)
        return y, pullback(dy)

    x = jax.ShapeDtypeStruct(shape, dtype)
    program = (jax.jit(both_ways).lower(x, x) if backward else jax.jit(function).lower(x)).compile()
    kernels, size = hlo.kernels(program.as_text()), 4 * x.size
    return Program(
        sum(not kernel.name.startswith("reduce-window") for kernel in kernels),
        [kernel for kernel in kernels if kernel.bytes > 0.4 * size],
        sum(kernel.bytes for kernel in kernels) / size,
        program.memory_analysis().temp_size_in_bytes / size,
        sum(kernel.operations.count("reduce") for kernel in kernels),
    )


def train(x, **options):
    return jaxnorm.batch_norm_train(x, **options)[0]


IMAGES = (32, 28, 28, 32)
LAST, FIRST = (8, 27, 27, 64), (8, 64, 27, 27)
lrn = partial(jaxnorm.lrn, depth_radius=2, beta=0.75)


def in_flax(x):
    return nn.BatchNorm(False).init_with_output(jax.random.key(0), x)[0]


# Two pairs of partial sums, of blocks of 7 or more, are written and read. So is a sample of 1 value in 32.
PARTIAL_SUMS = 2 / 7
OVERHEAD = 4 * PARTIAL_SUMS + 2 / 32


@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize("shape", [IMAGES, (1024, 512)])
def test_a_sampled_pivot_and_block_sums_leave_four_loops(shape):
    program = compiled(train, shape)
    assert len(program.loops) == 4
    assert program.passes < 8 + OVERHEAD
    assert program.temporaries < PARTIAL_SUMS
    assert program.kernels <= compiled(in_flax, shape).kernels + 2 + 2  # The sample, and block sums each way.
    # Arithmetic on per-channel values is done once, outside these loops.
    assert not {"rsqrt", "select", "divide"} & set(program.operations)


def test_a_mask_costs_no_pass():
    mask = np.arange(32 * 28 * 28).reshape(32, 28, 28, 1) % 3 > 0
    assert compiled(partial(train, mask=mask), IMAGES).passes < 8 + OVERHEAD + 4 * mask.size / (4 * np.prod(IMAGES))


def whole_and_mapped(name):
    """A function on the whole batch, and Equinox's layer on each example, both with parameters that get gradients."""

    def parameters(x):
        return x[0].reshape(1024, -1)[:, 0], x[1].reshape(1024, -1)[:, 0]

    def mapped(layer):
        def call(x):
            trained = eqx.tree_at(lambda layer: (layer.weight, layer.bias), layer, parameters(x))
            return jax.vmap(trained, (0, None), (0, None), "batch")(x, state)[0]

        state = eqx.nn.State(layer)
        return call

    function, layer = {
        "batch": (train, equinox.BatchNorm(1024, "batch")),
        "layer": (jaxnorm.layer_norm, equinox.LayerNorm(1024)),
        "rms": (jaxnorm.rms_norm, equinox.RMSNorm(1024)),
        "group": (partial(jaxnorm.group_norm, num_groups=32), equinox.GroupNorm(32, 1024)),
    }[name]
    return lambda x: function(x, scale=parameters(x)[0], offset=parameters(x)[1], axis=1), mapped(layer)


@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("batch", (512, 1024)),
        ("batch", (8, 1024, 8, 8)),
        ("layer", (512, 1024)),
        ("rms", (512, 1024)),
        ("group", (4, 1024, 16, 16)),
    ],
)
@pytest.mark.thorough
def test_equinox_under_vmap_moves_what_the_function_moves_on_the_whole_batch(name, shape):
    whole, mapped = (compiled(function, shape).passes for function in whole_and_mapped(name))
    assert mapped <= 1.05 * whole


def test_the_gradient_of_a_mapped_gradient_still_gets_the_tuned_backward():
    """Forward mode is the transpose of the rule. If `vmap` made it forget that, `grad` would get the plain schedule."""
    tangent = jax.vmap(lambda x, t: jax.jvp(train, (x,), (t,))[1])
    x = jax.ShapeDtypeStruct((2, *IMAGES), "float32")
    transposed = jax.jit(lambda x, dy: jax.linear_transpose(partial(tangent, x), x)(dy)).lower(x, x).compile()
    # The statistics read x, the sums x and dy, and the last loop reads both and writes dx.
    assert sum(kernel.bytes for kernel in hlo.kernels(transposed.as_text())) / (4 * x.size) < 6 + OVERHEAD


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_gradient_is_summed_in_shorter_blocks(dtype):
    loops = compiled(train, IMAGES, dtype).loops
    assert sorted(32 * 28 * 28 // loop.shape[0] for loop in loops if "reduce" in loop.operations) == [8, 14]


def test_short_rows_are_merged_for_the_sums():
    loops = compiled(partial(train, axis=1), (32, 128, 14, 14)).loops
    assert {loop.shape[-1] for loop in loops if "reduce" in loop.operations} == {14 * 14}


@with_barriers
def test_short_rows_are_merged_for_y_and_dx():
    assert compiled(partial(train, axis=1), (32, 128, 14, 14)).shortest_row == 14 * 14
    assert compiled(partial(lrn, axis=1), FIRST).shortest_row == 27 * 27


@with_barriers
@pytest.mark.parametrize(("dtype", "row"), [("bfloat16", 14 * 14), ("float32", 14)])
def test_inference_merges_short_rows_in_16_bits_only(dtype, row):
    infer = partial(jaxnorm.batch_norm, mean=np.zeros(128), variance=np.ones(128), axis=1)
    assert compiled(infer, (32, 128, 14, 14), dtype, backward=False).shortest_row == row


@with_barriers
def test_stacked_layers_do_not_redo_each_others_arithmetic():
    one, four = (compiled(function, IMAGES) for function in (train, lambda x: train(train(train(train(x))))))
    assert len(four.operations) <= 4 * len(one.operations)


def test_long_sums_take_one_axis_at_a_time():
    text = jax.jit(partial(jaxnorm.batch_moments, axis=1)).lower(jnp.ones((30, 2, 30, 30))).as_text()
    sums = re.findall(r"across dimensions = \[(.*?)\] : \(tensor<([\dx]+)xf32>", text)
    assert max(sum(shape.split("x")[int(axis)] != "1" for axis in axes.split(",")) for axes, shape in sums) == 1


@pytest.mark.parametrize(
    "function",
    [jaxnorm.layer_norm, jaxnorm.rms_norm, jaxnorm.instance_norm, partial(jaxnorm.group_norm, num_groups=32)],
    ids=["layer", "rms", "instance", "group"],
)
@pytest.mark.parametrize(("backward", "dtype", "loops"), [(True, "float32", 4), (False, "bfloat16", 2)])
def test_the_other_norms_write_no_large_temporary(function, backward, dtype, loops):
    program = compiled(function, (4, 256, 768), dtype, backward=backward)
    assert len(program.loops) == loops
    assert program.temporaries < PARTIAL_SUMS


@pytest.mark.parametrize("function", [jaxnorm.layer_norm, jaxnorm.rms_norm])
def test_a_frozen_offset_writes_no_large_temporary(function):
    program = compiled(lambda x: function(x, scale=x[0], offset=np.ones(768)), (1024, 768))
    assert program.temporaries < 2 * PARTIAL_SUMS  # The sums down the columns have partial sums too.


def test_a_row_is_summed_in_narrow_tiles():
    assert {loop.shape[-1] for loop in compiled(jaxnorm.layer_norm, (512, 1024)).loops} == {16, 1024}


def test_a_short_row_is_summed_at_once():
    assert compiled(jaxnorm.layer_norm, (8192, 16)).reductions == 2  # One each way, and none to finish them.


@pytest.mark.parametrize("backward", [True, False])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((256, 4096), "float32"), ((8192, 1, 1, 2048), "bfloat16"), ((512, 2, 2, 2048), "bfloat16")]
)
def test_groups_with_few_positions_keep_no_statistic_for_each_channel(shape, dtype, backward):
    """A single float32 statistic for each channel would be as large as x in float32."""
    assert compiled(partial(jaxnorm.group_norm, num_groups=32), shape, dtype, backward=backward).temporaries < 1


def test_a_groups_statistics_are_repeated_before_the_loops():
    group, instance = (
        compiled(f, (4, 256, 768)) for f in (partial(jaxnorm.group_norm, num_groups=32), jaxnorm.instance_norm)
    )
    assert group.operations.count("broadcast") <= instance.operations.count("broadcast")


@pytest.mark.parametrize(
    ("options", "shape", "loops", "temporaries"),
    # Each padded copy is longer by the window's reach. With channels first only the indirect term is written.
    [({}, LAST, 5, 2 * 68 / 64), ({"axis": 1}, FIRST, 3, 1), ({"depth_radius": 5}, LAST, 6, 2 * 74 / 64)],
    ids=["channels last", "channels first", "wider"],
)
def test_lrn_recomputes_its_terms_and_keeps_its_window_sums_as_written(options, shape, loops, temporaries):
    program = compiled(partial(lrn, **options), shape)
    assert len(program.loops) <= loops
    assert program.temporaries <= temporaries + 0.005
    # Two roots for y, two for the indirect terms, and two again for dx.
    assert program.operations.count("sqrt") == 6
    assert not {"power", "exponential"} & set(program.operations)


@pytest.mark.parametrize("backward", [True, False])
def test_a_general_power_takes_no_logarithm(backward):
    program = compiled(partial(lrn, beta=0.6), LAST, backward=backward)
    assert not {"power", "exponential", "log"} & set(program.operations)


def test_16_bit_values_are_not_shifted_beside_the_power():
    def edges(dtype):
        return compiled(partial(lrn, axis=1), FIRST, dtype).operations.count("pad")

    assert edges("bfloat16") < edges("float32") / 2


@with_barriers
@pytest.mark.parametrize("options", [{"depth_radius": 1}, {"beta": 0.6}], ids=str)
def test_the_last_loop_of_a_channels_last_lrn_tests_for_no_edge(options):
    assert "pad" not in compiled(partial(lrn, **options), LAST).loops[-1].operations


def test_a_box_is_summed_from_one_padded_copy():
    assert len(compiled(partial(lrn, depth_radius=1, axis=(1, 2)), LAST).loops) <= 6


@with_barriers
def test_a_wide_window_is_summed_in_two_levels():
    # Three sums of 49 values each, and the squares' again for dx.
    assert compiled(partial(lrn, depth_radius=24), LAST).operations.count("add") < 2 * 49
