"""`convert` and `recompute_statistics`, on models that are built from the libraries' own layers."""

import io
from functools import partial

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.core import FrozenDict
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxnorm.layers import equinox, linen
from tests.frameworks import import_nnx
from tests.reference import assert_close, f64, make_mesh, normal, own_statistics_plain, thorough

pytestmark = pytest.mark.usefixtures("lenient")

KEY = jax.random.key(0)
X = normal((8, 4), mean=3, deviation=2)
FAR = np.asarray(X) + np.float32(9000)  # Flax's own variance is lost here.
BATCHES = [X, normal((3, 4), 1, mean=-1), normal((8, 4), 2)]


def normalized(x, axis=0):
    return own_statistics_plain(f64(x), axis)


def moments(*arrays):
    return np.concatenate(list(map(f64, arrays))).mean(0), np.concatenate(list(map(f64, arrays))).var(0)


def second_input(batch):
    """What the second batch norm of a model sees."""
    return 2 * normalized(batch) + f64(batch)


def calls_to_jaxnorm(function, *arguments):
    return str(jax.make_jaxpr(function)(*arguments)).count("operation=")


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, train=True):
        return 2 * nn.BatchNorm(not train)(x) + x, None


class Twice(nn.Module):
    kind: str = "plain"

    @nn.compact
    def __call__(self, x, train=True):
        if self.kind in ("scanned", "scanned and shared"):
            shared = {"variable_broadcast": "params", "variable_carry": "batch_stats"}
            options = shared if "shared" in self.kind else {"variable_axes": {"params": 0, "batch_stats": 0}}
            scan = nn.scan(lambda block, x, _: block(x, train), split_rngs={"params": False}, length=2, **options)
            block = Block()
            return block(x, train)[0] if self.is_initializing() and "shared" in self.kind else scan(block, x, None)[0]
        if self.kind == "mapped":
            options = {"variable_axes": {"params": 0, "batch_stats": 0}, "split_rngs": {"params": True}}
            return nn.vmap(Block, in_axes=(0, None), **options)()(jnp.stack([x, 2 * x]), train)[0]
        kinds = {"rematerialized": partial(nn.remat, static_argnums=2), "jitted": partial(nn.jit, static_argnums=2)}
        kind = kinds.get(self.kind, lambda kind: kind)(Block)
        blocks = [kind()] * 2 if self.kind == "shared" else [kind(), kind()]
        return blocks[1](blocks[0](x, train)[0], train)[0]


KINDS = ["shared", "scanned", *thorough("plain", "scanned and shared", "mapped", "rematerialized", "jitted")]


@pytest.mark.parametrize("kind", KINDS)
def test_linen_convert(kind):
    stock = Twice(kind)
    variables, train = stock.init(KEY, X), partial(nn.Module.apply, mutable="batch_stats")
    expected, ours = train(stock, variables, X), linen.convert(stock)
    chex.assert_trees_all_equal(ours.init(KEY, X), variables)
    assert_close(jax.jit(train, static_argnums=0)(ours, variables, X), expected)
    assert (
        calls_to_jaxnorm(partial(train, ours, variables), X)
        > 0
        == calls_to_jaxnorm(partial(train, stock, variables), X)
    )
    frozen = train(linen.convert(stock, frozen=True), variables | expected[1], X)
    assert_close(frozen, train(stock, variables | expected[1], X, False))


@pytest.mark.parametrize("kind", KINDS)
def test_linen_recompute(kind):
    stock = Twice(kind)
    variables = FrozenDict(stock.init(KEY, X))
    new = linen.recompute_statistics(stock, variables, iter(BATCHES), train=False)
    assert jax.tree.structure(new) == jax.tree.structure(variables)
    second = [2 * batch if kind == "mapped" else second_input(batch) for batch in BATCHES]
    expected = [moments(*BATCHES, *second)] if "shared" in kind else [moments(*BATCHES), moments(*second)]
    assert_close(new["batch_stats"], list(np.stack(expected, 1)) if kind in ("scanned", "mapped") else expected)
    chex.assert_trees_all_equal(linen.recompute_statistics(linen.convert(stock, frozen=True), new, [2 * X]), new)


class Custom(nn.BatchNorm):
    def __call__(self, x):
        return super().__call__(x, False)


class Parts(nn.Module):
    given: nn.Module

    def setup(self):
        self.norms = [nn.LayerNorm(epsilon=1e-5, scale_init=nn.with_partitioning(nn.initializers.ones, ("a",)))]
        self.attention = nn.MultiHeadAttention(2, normalize_qk=True)

    def encode(self, x):
        return self.norms[0](x)

    def __call__(self, x):
        return self.encode(x), self.given(x), self.attention(x)


def test_linen_through_any_method_and_inside_attention():
    stock = Parts(nn.GroupNorm(1, epsilon=1e-5))
    ours, variables = linen.convert(stock), stock.init(KEY, X)
    bound = ours.bind(variables)
    ys = [ours.apply(variables, FAR, method=method) for method in ("encode", Parts.encode, ours.encode)]
    for y in [*ys, bound.encode(FAR), bound.norms[0](FAR), bound.given(FAR), *ours.apply(variables, FAR)[:2]]:
        assert_close(y, normalized(FAR, 1))
    assert calls_to_jaxnorm(partial(ours.apply, variables, method=lambda model, x: model.attention(x)), X) > 0
    assert nn.get_partition_spec(ours.init(KEY, X)) == nn.get_partition_spec(variables)
    assert linen.convert(stock) == ours != stock


@pytest.mark.parametrize("how", ["field", "setup", "compact"])
def test_linen_as_a_submodule(how):
    class Outer(nn.Module):
        change: object
        inner: object = None

        def setup(self):
            self.made = self.change(Twice()) if how == "setup" else None

        @nn.compact
        def __call__(self, x):
            inner = self.inner or self.made or self.change(Twice())
            return inner(x), nn.BatchNorm(False)(x)

    changes = lambda module: module, partial(linen.convert, frozen=True)
    stock, ours = (Outer(change, change(Twice()) if how == "field" else None) for change in changes)
    variables = stock.init(KEY, X)
    chex.assert_trees_all_equal(ours.init(KEY, X), variables)
    (inner, outer), _ = ours.apply(variables, X, mutable="batch_stats")
    assert_close((inner, outer), ((1 + 2 / np.sqrt(1 + 1e-5)) ** 2 * X, normalized(X)))


def test_linen_pools_over_a_named_axis_and_leaves_a_subclass_alone():
    model, variables = linen.convert(Twice(), axis_name="i"), Twice().init(KEY, X)
    halves = jax.vmap(lambda x: model.apply(variables, x, mutable=True)[0], axis_name="i")(X.reshape(2, 4, 4))
    assert_close(halves.reshape(X.shape), Twice().apply(variables, X, mutable=True)[0])
    assert calls_to_jaxnorm(partial(linen.convert(Custom(), frozen=True).init_with_output, KEY), X) == 0
    with pytest.raises(ValueError, match="no batch norm"):
        linen.recompute_statistics(Custom(), Custom().init(KEY, X), [X])


def test_masks_count_rightly_and_each_shape_compiles_once():
    traces = []

    class Masked(nn.Module):
        @nn.compact
        def __call__(self, x, mask):
            traces.append(x.shape)
            return linen.BatchRenorm(True)(x, mask=mask)

    batches = [(jnp.where(x[:, :1] > 0, x, np.nan), x[:, :1] > 0) for x in BATCHES[::2] * 3]
    variables = Masked().init(KEY, *batches[0])
    traces.clear()
    new = linen.recompute_statistics(
        Masked(), variables, jax.device_put(batches, NamedSharding(make_mesh(), P("batch")))
    )
    mean, steps, variance = jax.tree.leaves(new["batch_stats"])
    assert_close((mean, variance), moments(*(x[mask[:, 0]] for x, mask in batches)))
    assert (traces, steps) == ([X.shape], 0)


def test_recomputing_holds_one_batch_at_a_time():
    def batches():
        for seed in range(20):
            live.append(len(jax.live_arrays()))
            yield normal((8, 4), seed)

    live = []
    linen.recompute_statistics(Twice(), Twice().init(KEY, X), batches())
    assert max(live[10:]) <= max(live[:10])


def nnx_model(kind):
    nnx = import_nnx()[0]

    class Model(nnx.Module):
        def __init__(self):
            def make(_):
                return nnx.BatchNorm(4, rngs=nnx.Rngs(0))

            self.first = nnx.vmap(make)(jnp.arange(2)) if kind in ("scanned", "mapped") else make(0)
            self.second = self.first if kind in ("shared", "scanned", "mapped") else make(0)

        def __call__(self, x):
            def block(x, norm):
                return 2 * norm(x) + x

            if kind == "scanned":
                return nnx.scan(block, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.first)
            if kind == "mapped":
                return nnx.vmap(block)(jnp.stack([x, 2 * x]), self.first)
            block = nnx.remat(block) if kind == "rematerialized" else block
            return block(block(x, self.first), self.second)

    return Model()


@pytest.mark.parametrize("kind", ["shared", "scanned", *thorough("plain", "mapped", "rematerialized")])
def test_nnx(kind):
    (flax_nnx, nnx), stock = import_nnx(), nnx_model(kind)
    start, ours = jax.tree.leaves(flax_nnx.state(stock)), nnx.convert(stock)
    assert (type(stock.first), type(ours.first)) == (flax_nnx.BatchNorm, nnx.BatchNorm)
    assert (ours.first is ours.second) == (stock.first is stock.second)

    stock.eval()
    y, new = ours(X), nnx.recompute_statistics(stock, BATCHES)
    chex.assert_trees_all_equal(jax.tree.leaves(flax_nnx.state(stock)), start)
    assert flax_nnx.graphdef(new) == flax_nnx.graphdef(stock)
    second = [2 * batch if kind == "mapped" else second_input(batch) for batch in BATCHES]
    expected = [moments(*BATCHES, *second)] if kind == "shared" else [moments(*BATCHES), moments(*second)]
    assert_close(
        flax_nnx.state(new, flax_nnx.BatchStat), list(np.stack(expected, 1)) if new.first.mean.ndim > 1 else expected
    )

    stock.train()
    assert_close((y, flax_nnx.state(ours)), (stock(X), flax_nnx.state(stock)))
    frozen = nnx.convert(new, frozen=True)
    frozen.train()
    assert_close((frozen(X), flax_nnx.state(nnx.recompute_statistics(frozen, [X]))), (new(X), flax_nnx.state(new)))


@pytest.mark.thorough
def test_nnx_attention_annotations_and_named_axes():
    flax_nnx, nnx = import_nnx()
    attention = flax_nnx.MultiHeadAttention(2, 4, normalize_qk=True, decode=False, rngs=flax_nnx.Rngs(0))
    attention.query_ln.scale.set_metadata(note=("a",))
    converted = nnx.convert(attention)
    assert (type(converted.query_ln), converted.query_ln.scale.note) == (nnx.LayerNorm, ("a",))
    assert_close(converted(X), attention(X))
    model = nnx.convert(nnx_model("plain"), axis_name="i")
    halves = jax.vmap(lambda x: nnx.convert(model)(x), axis_name="i")(X.reshape(2, 4, 4))
    assert_close(halves.reshape(X.shape), nnx_model("plain")(X))


class Equinox(eqx.Module):
    norms: object
    last: eqx.nn.LayerNorm

    def __init__(self, kind, make):
        self.norms = eqx.filter_vmap(make, axis_size=2)() if kind == "scanned" else [make(), make()]
        self.last = eqx.nn.LayerNorm(4)

    def __call__(self, x, state):
        def block(x, norm, state):
            y, state = norm(x, state)
            return 2 * y + x, state

        if isinstance(self.norms, list):
            x, state = block(x, self.norms[0], state)
            x, state = eqx.filter_checkpoint(block)(x, self.norms[1], state)
            return self.last(x), state
        arrays, static = eqx.partition(self.norms, eqx.is_array)
        scanned = arrays, state.substate(self.norms)
        x, states = jax.lax.scan(lambda x, own: block(x, eqx.combine(own[0], static), own[1]), x, scanned)
        return self.last(x), state.update(states)


def run_equinox(model, state, x=X):
    return jax.vmap(model, (0, None), (0, None), "batch")(x, jax.tree.map(lambda leaf: leaf, state))


@pytest.mark.parametrize("kind", ["plain", *thorough("scanned")])
@pytest.mark.parametrize("mode", ["batch", *thorough("ema", "renorm")])
def test_equinox(mode, kind):
    make = (
        partial(equinox.BatchRenorm, 4, "batch")
        if mode == "renorm"
        else partial(eqx.nn.BatchNorm, 4, "batch", mode=mode)
    )
    stock, state = eqx.nn.make_with_state(Equinox)(kind, make)
    eqx.tree_serialise_leaves(file := io.BytesIO(), (stock, state))
    ours, _ = eqx.tree_deserialise_leaves(io.BytesIO(file.getvalue()), (equinox.convert(stock), state))
    assert isinstance(ours.last, equinox.LayerNorm)
    assert_close(run_equinox(ours, state), run_equinox(stock, state))

    new = equinox.recompute_statistics(eqx.nn.inference_mode(stock), state, BATCHES)
    expected = [moments(*BATCHES), moments(*map(second_input, BATCHES))]
    found = (
        [norm.statistics(new) for norm in ours.norms]
        if kind == "plain"
        else list(np.stack(ours.norms.statistics(new), 1))
    )
    assert_close(found, list(np.array(expected)) if kind == "scanned" else expected)
    frozen = eqx.nn.inference_mode(equinox.convert(stock, frozen=True), False)
    assert_close(run_equinox(frozen, new), (run_equinox(eqx.nn.inference_mode(stock), new)[0], new))
    chex.assert_trees_all_equal(equinox.recompute_statistics(frozen, new, [X]), new)


def test_equinox_keeps_a_16_bit_state_and_takes_a_forward_for_more_axes():
    stock, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(4, "batch", dtype=jnp.bfloat16, mode="batch")
    chex.assert_trees_all_equal_dtypes(
        *(run_equinox(m, state, X.astype("bfloat16")) for m in (equinox.convert(stock), stock))
    )
    model, state = eqx.nn.make_with_state(equinox.BatchNorm)(4, "batch")
    model = equinox.convert(model, axis_name="i")
    with pytest.raises(ValueError, match="Pass a forward"):
        equinox.recompute_statistics(model, state, [X])

    def forward(model, state, batch):
        return jax.vmap(partial(run_equinox, model, state), 0, (0, None), "i")(batch.reshape(2, 4, 4))

    assert_close(model.statistics(equinox.recompute_statistics(model, state, [X], forward=forward)), moments(X))


def test_no_batches_and_no_batch_norm_are_errors():
    with pytest.raises(ValueError, match="batches is empty"):
        linen.recompute_statistics(Twice(), Twice().init(KEY, X), iter(()))
    with pytest.raises(ValueError, match="no batch norm"):
        linen.recompute_statistics(nn.Dense(2), nn.Dense(2).init(KEY, X), [X])
    with pytest.raises(ValueError, match="no batch norm"):
        equinox.recompute_statistics(*eqx.nn.make_with_state(eqx.nn.LayerNorm)(4), [X])
    flax_nnx, nnx = import_nnx()
    with pytest.raises(ValueError, match="no batch norm"):
        nnx.recompute_statistics(flax_nnx.LayerNorm(4, rngs=flax_nnx.Rngs(0)), [X])
