"""Train with an installed jaxnorm. `package.sh` runs this outside the checkout, with "core" or "extras"."""

import importlib.resources
import importlib.util
import sys

import jax
import jax.numpy as jnp

import jaxnorm
from jaxnorm import compat


def train(name, normalize):
    x = 100 + jax.random.normal(jax.random.key(0), (64, 4))
    target = x[:, 0] - x[:, 0].mean()
    step = jax.jit(jax.value_and_grad(lambda w: jnp.mean((normalize(x @ w)[:, 0] - target) ** 2)))
    weights, losses = jax.random.normal(jax.random.key(1), (4, 3)), []
    for _ in range(200):
        loss, gradient = step(weights)
        weights -= 0.3 * gradient
        losses.append(loss)
    assert losses[-1] < losses[0] / 10, losses
    print(f"{name}: the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")


if __name__ == "__main__":
    assert "site-packages" in jaxnorm.__file__
    assert importlib.resources.files(jaxnorm).joinpath("py.typed").is_file()
    if sys.argv[1] == "core":
        assert importlib.util.find_spec("flax") is None
        train("core", lambda x: jaxnorm.lrn(jaxnorm.batch_norm_train(x)[0], alpha=0.01))
        train("compat", lambda x: compat.torch.batch_norm(x, None, None, training=True)[0])
    else:
        import equinox as eqx

        from jaxnorm.layers import equinox, linen

        train("linen", lambda x: linen.BatchNorm(False).init_with_output(jax.random.key(0), x)[0])

        def with_equinox(x):
            layer, state = eqx.nn.make_with_state(equinox.BatchNorm)(3, "batch")
            return jax.vmap(layer, (0, None), (0, None), "batch")(x, state)[0]

        train("equinox", with_equinox)
