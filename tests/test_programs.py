"""Each trick of the CPU tuning has a bound here, on the compiled program, that fails without it."""

import dataclasses
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from benchmarks import hlo

pytestmark = pytest.mark.usefixtures("optimized")
with_barriers = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="Earlier JAX drops barriers before it fuses.")


@dataclasses.dataclass
class Program:
    """Sizes are in float32 arrays of the shape of x."""

    kernels: int  # But for the steps that JAX 0.7 cuts each long sum into.
    loops: list[hlo.Kernel]  # The kernels that read or write a large array.
    passes: float
    temporaries: float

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
    )


def train(x, **options):
    return jaxnorm.batch_norm_train(x, **options)[0]


IMAGES = (32, 28, 28, 32)
LAST, FIRST = (8, 27, 27, 64), (8, 64, 27, 27)
lrn = partial(jaxnorm.lrn, depth_radius=2, beta=0.75)


@pytest.mark.parametrize("shape", [IMAGES, (128, 4096)])
def test_a_sampled_pivot_and_block_sums_leave_four_loops(shape):
    program = compiled(train, shape)
    assert len(program.loops) == 4
    assert program.kernels <= 16
    assert program.passes < 9.5
    assert program.temporaries < 0.3
    # Arithmetic on per-channel values is done once, outside these loops.
    assert len(program.operations) <= 72


def test_a_mask_costs_no_pass():
    assert compiled(partial(train, mask=np.arange(32 * 28 * 28).reshape(32, 28, 28, 1) % 3 > 0), IMAGES).passes < 10


def test_a_named_vmap_sums_its_gradients_when_they_are_small():
    assert compiled(jax.vmap(partial(train, axis=0, axis_name="i"), axis_name="i"), (32, 32, 28, 28)).passes < 9.5


def test_a_16_bit_gradient_is_summed_in_shorter_blocks():
    loops = compiled(train, IMAGES, "bfloat16").loops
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
    assert program.temporaries < 0.3


def test_a_row_is_summed_in_narrow_tiles():
    assert {loop.shape[-1] for loop in compiled(jaxnorm.layer_norm, (512, 1024)).loops} == {16, 1024}


def test_a_short_row_is_summed_at_once():
    assert compiled(jaxnorm.layer_norm, (8192, 16)).kernels < compiled(jaxnorm.layer_norm, (2048, 64)).kernels - 2


def test_groups_of_flat_features_are_rows():
    assert compiled(partial(jaxnorm.group_norm, num_groups=32), (256, 4096)).temporaries < 0.5


def test_a_groups_statistics_are_repeated_before_the_loops():
    group, instance = (
        compiled(f, (4, 256, 768)) for f in (partial(jaxnorm.group_norm, num_groups=32), jaxnorm.instance_norm)
    )
    assert group.operations.count("broadcast") <= instance.operations.count("broadcast")


@pytest.mark.parametrize(
    ("options", "shape", "loops", "temporaries"),
    [({}, LAST, 5, 2.1), ({"axis": 1}, FIRST, 3, 1.0), ({"depth_radius": 5}, LAST, 6, 2.4)],
    ids=["channels last", "channels first", "wider"],
)
def test_lrn_recomputes_its_terms_and_keeps_its_window_sums_as_written(options, shape, loops, temporaries):
    program = compiled(partial(lrn, **options), shape)
    assert len(program.loops) <= loops
    assert program.temporaries <= temporaries + 0.005
    # Two roots for y, two for the pulls, and two again for dx.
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
