"""The layers."""

import inspect
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

import jaxnorm
from jaxnorm import RunningStats, Stream, _averaging
from jaxnorm._plumbing.arguments import AxisName
from jaxnorm._plumbing.arrays import widen
from jaxnorm.layers import _shared

State = eqx.nn.State
_NO_STATE: Any = inspect.signature(eqx.nn.LayerNorm.__call__).parameters["state"].default


class BatchNorm(eqx.nn.BatchNorm):
    """`eqx.nn.BatchNorm`, with `mode="batch"` as the default, and with a `mask`.

    Map it over the batch with `jax.vmap(..., axis_name=axis_name)`. In the mode `"batch"`, inference takes
    the initial value's share out of the running statistics. That leaves a rounding error in the first steps'
    variance, of up to `1.2e-7 / (1 - momentum**steps)`. The running statistics are float32 at least,
    whatever `dtype` is.

    Examples:
        >>> layer, state = eqx.nn.make_with_state(equinox.BatchNorm)(1, "batch")
        >>> batched = jax.vmap(layer, in_axes=(0, None), out_axes=(0, None), axis_name="batch")
        >>> y, state = batched(jnp.array([[1.0], [5.0]]), state)
        >>> print(y.ravel(), *layer.statistics(state))
        [-1.  1.] [3.] [4.]
    """

    dtype: Any = eqx.field(static=True)  # None after `convert`: then it is that of the state.
    is_frozen: bool = eqx.field(static=True, default=False, kw_only=True)

    def __init__(
        self,
        input_size: int,
        axis_name: AxisName,
        eps: float = 1e-5,
        channelwise_affine: bool = True,
        momentum: float = 0.99,
        inference: bool = False,
        dtype: Any = None,
        mode: Literal["ema", "batch", "legacy"] = "batch",
    ) -> None:
        self.dtype = jax.dtypes.canonicalize_dtype(float if dtype is None else dtype)
        wide = self.dtype if self.dtype.itemsize > 2 else jnp.float32
        super().__init__(input_size, axis_name, eps, channelwise_affine, momentum, inference, wide, mode)
        self.weight, self.bias = jax.tree.map(lambda array: array.astype(self.dtype), (self.weight, self.bias))

    def statistics(self, state: State) -> RunningStats:
        """The mean and variance that inference applies."""
        running = RunningStats(*map(widen, state.get(self.running_index)))
        if self.batch_counter is None:
            return running
        return _averaging.debiased(running, state.get(self.batch_counter), self.momentum)

    def as_stored(self, running: RunningStats, state: State) -> tuple[Array, ...]:
        """In the dtype of the state, which has 16 bits if Equinox's own layer made it so."""
        return tuple(new.astype(old.dtype) for new, old in zip(running, state.get(self.running_index), strict=True))

    def __call__(
        self,
        x: Array,
        state: State,
        *,
        key: Array | None = None,
        inference: bool | None = None,
        mask: Array | None = None,
    ) -> tuple[Array, State]:
        """Return `y` and the new state. `mask` is as in `jaxnorm.batch_norm_train`; `key` is ignored."""
        x, stored = jnp.asarray(x), state.get(self.running_index)
        own_dtype = stored[0].dtype if self.dtype is None else self.dtype
        inference = self.is_frozen or (self.inference if inference is None else inference)
        if _shared.is_complex(x, own_dtype) and mask is None:
            return super().__call__(x, state, inference=inference)
        with jax.numpy_dtype_promotion("standard"):
            is_untouched = self.weight is None and self.mode == "batch" and not inference
            dtype = jnp.result_type(x, 1.0 if is_untouched else own_dtype if self.weight is None else self.weight)
        options: Any = {"scale": self.weight, "offset": self.bias, "epsilon": self.eps, "axis": 0, "mask": mask}
        if isinstance(stored, Stream):  # See `recompute_statistics`.
            y, moments = jaxnorm.batch_norm_train(x.astype(dtype), axis_name=self.axis_name, **options)
            state = state.set(self.running_index, jaxnorm.update_stream(stored, moments))
        elif inference:
            y = jaxnorm.batch_norm(x.astype(dtype), *self.statistics(state), **options)
        elif self.mode == "batch":
            y, state = self._train_on_batch(x.astype(dtype), state, options)
        else:
            y, state = self._train_on_average(x.astype(dtype), state, options)
        return y.astype(dtype), state

    @property
    def running_index(self) -> Any:
        return self.batch_state_index if self.mode == "batch" else self.ema_state_index

    def _normalize(self, x: Array, state: State, options: dict[str, Any]) -> tuple[Array, jaxnorm.Moments]:
        return jaxnorm.batch_norm_train(x, axis_name=self.axis_name, **options)

    def _train_on_batch(self, x: Array, state: State, options: dict[str, Any]) -> tuple[Array, State]:
        counter: Any = self.batch_counter
        y, moments = self._normalize(x, state, options)
        steps = state.get(counter)
        running, counts = _averaging.update_counted(state.get(self.running_index), steps, moments, self.momentum)
        return y, state.set(self.running_index, self.as_stored(running, state)).set(
            counter, jnp.where(counts, steps + 1, steps)
        )

    def _train_on_average(self, x: Array, state: State, options: dict[str, Any]) -> tuple[Array, State]:
        flag: Any = self.ema_first_time_index
        x, is_first = widen(x), state.get(flag)  # Widened once, so that the two parts of dx are rounded together.
        moments = jaxnorm.batch_moments(x, axis=0, mask=options["mask"], axis_name=self.axis_name)
        blend, running, counts = _averaging.update_seeded(
            state.get(self.running_index), is_first, moments, self.momentum
        )
        y = jaxnorm.batch_norm(x, *blend, **options)
        return y, state.set(self.running_index, self.as_stored(running, state)).set(flag, is_first & ~counts)


class BatchRenorm(BatchNorm):
    """`jaxnorm.batch_renorm` with the arguments of `BatchNorm` but `mode`. Its `batch_counter` counts the steps.

    Args:
        warmup_steps: For this many training steps it is a plain batch norm. The default is CrossQ's.
        rmax: As in `jaxnorm.batch_renorm`.
        dmax: As in `jaxnorm.batch_renorm`.

    Examples:
        >>> layer, state = eqx.nn.make_with_state(equinox.BatchRenorm)(1, "batch", warmup_steps=0)
        >>> batched = jax.vmap(layer, in_axes=(0, None), out_axes=(0, None), axis_name="batch")
        >>> print(batched(jnp.array([[1.0], [5.0]]), state)[0].ravel())
        [1. 5.]
    """

    warmup_steps: int = eqx.field(static=True)
    rmax: float = eqx.field(static=True)
    dmax: float = eqx.field(static=True)

    def __init__(
        self, *arguments: Any, warmup_steps: int = 100_000, rmax: float = 3.0, dmax: float = 5.0, **options: Any
    ) -> None:
        super().__init__(*arguments, **options, mode="batch")  # type: ignore[misc]
        self.warmup_steps, self.rmax, self.dmax = warmup_steps, rmax, dmax

    def _normalize(self, x: Array, state: State, options: dict[str, Any]) -> tuple[Array, jaxnorm.Moments]:
        counter: Any = self.batch_counter
        limits = _shared.limits(self, state.get(counter))
        return jaxnorm.batch_renorm(x, self.statistics(state), axis_name=self.axis_name, **limits, **options)


class LayerNorm(eqx.nn.LayerNorm):
    """`eqx.nn.LayerNorm`.

    Examples:
        >>> print(equinox.LayerNorm(2)(jnp.array([9000.0, 9002.0])))
        [-1.  1.]
    """

    def __call__(self, x: Array, state: State = _NO_STATE, *, key: Array | None = None) -> Any:
        if _shared.is_complex(x) or x.shape != self.shape:  # Equinox has the error for a wrong shape.
            return _with_state(super().__call__(x), state)
        return _with_state(_normalize(self, x, range(x.ndim), range(x.ndim)), state)


class RMSNorm(eqx.nn.RMSNorm):
    """`eqx.nn.RMSNorm`."""

    def __call__(self, x: Array, state: State = _NO_STATE, *, key: Array | None = None) -> Any:
        if _shared.is_complex(x) or x.shape != self.shape:
            return _with_state(super().__call__(x), state)
        return _with_state(_normalize(self, x, range(x.ndim), range(x.ndim), centred=False), state)


class GroupNorm(eqx.nn.GroupNorm):
    """`eqx.nn.GroupNorm`."""

    def __call__(self, x: Array, state: State = _NO_STATE, *, key: Array | None = None) -> Any:
        if _shared.is_complex(x):
            return _with_state(super().__call__(x), state)
        return _with_state(_normalize(self, x, range(1, x.ndim), 0, num_groups=self.groups), state)


def _static(default: Any) -> Any:
    return eqx.field(default=default, static=True, converter=_shared.hashable)


class LocalResponseNorm(_shared.with_lrn_options(eqx.Module, _static, axis=0)):  # type: ignore[misc]
    """`jaxnorm.lrn` as a layer, with the same options, except that the channels are axis 0.

    Examples:
        >>> print(equinox.LocalResponseNorm(depth_radius=1, bias=2, beta=1)(jnp.arange(1, 5)))
        [0.1429 0.125  0.0968 0.1481]
    """

    def __call__(self, x: Array, *, key: Array | None = None) -> Array:
        return _shared.lrn(self, x)


def _normalize(layer: Any, x: Array, reduced: Any, features: Any, **options: Any) -> Array:
    dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else float
    return _shared.own_statistics(
        x, layer.weight, layer.bias, dtype=dtype, reduced=reduced, features=features, epsilon=layer.eps, **options
    )


def _with_state(y: Array, state: State) -> Any:
    return y if state is _NO_STATE else (y, state)
