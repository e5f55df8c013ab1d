"""One of the two workers of `test_two_processes`. Arguments: a port on loopback, and 0 or 1."""

import sys
from functools import partial

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxnorm
from tests.reference import assert_close, train_float64

if __name__ == "__main__":
    address, rank = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    mesh = Mesh(np.array(jax.devices()), ("batch",))
    x, dy = np.random.default_rng(0).normal(5, size=(2, 8, 9, 3)).astype(np.float32)
    mask = (np.arange(8) < 6).reshape(8, 1, 1)
    expected_y, expected_dx, *_ = (np.pad(a, [(0, 2), (0, 0), (0, 0)]) for a in train_float64(x[:6], dy[:6])[:2])
    own = slice(4 * rank, 4 * rank + 4)
    arrays = [jax.make_array_from_process_local_data(NamedSharding(mesh, P("batch")), a[own]) for a in (x, dy, mask)]

    def step(x, dy, mask, axis_name=None):
        y, pullback = jax.vjp(lambda x: jaxnorm.batch_norm_train(x, mask=mask, axis_name=axis_name)[0], x)
        return y, *pullback(dy)

    named = jax.shard_map(partial(step, axis_name="batch"), mesh=mesh, in_specs=P("batch"), out_specs=P("batch"))
    for function in (step, named):
        y, dx = jax.jit(function)(*arrays)
        assert_close((y.addressable_data(0), dx.addressable_data(0)), (expected_y[own], expected_dx[own]))
    print("equal to one device")
    jax.distributed.shutdown()
