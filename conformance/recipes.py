"""The manual's one-line recipes, each beside the real layer of Keras, Haiku or `transformers` that it stands for.

`python -m conformance.recipes` runs those layers and records their answers. The tests replay them.
"""

import dataclasses
import importlib
import importlib.metadata
import json
import os
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxnorm

RECORDING = Path(__file__).with_name("recorded_recipes.json")
# A parameter on the wrong axis is an error in the first, and only wrong numbers in the second.
SHAPES = [(2, 3, 6), (4, 4, 4)]


@dataclasses.dataclass
class Recipe:
    expression: str  # As the manual has it.
    layer: str
    options: dict = dataclasses.field(default_factory=dict)  # For the real layer.
    names: dict = dataclasses.field(default_factory=dict)  # What else the expression refers to.
    dtype: str = "float32"

    def __str__(self):
        return f"{self.layer}({self.options}) in {self.dtype}"


KERAS_LAYER = "jaxnorm.layer_norm(x, scale=gamma, offset=beta, axis=axis, epsilon=1e-3)"
KERAS_GROUP = "jaxnorm.group_norm(x, groups, scale=gamma, offset=beta, axis=axis, epsilon=1e-3)"
KERAS_INSTANCE = "jaxnorm.instance_norm(x, scale=gamma, offset=beta, axis=axis, epsilon=1e-3)"
KERAS_RMS = "jaxnorm.rms_norm(x, scale=full_rank(scale), axis=axis, epsilon=1e-6)"
HAIKU_LAYER = "jaxnorm.layer_norm(x, scale=full_rank(scale), offset=full_rank(offset), axis=axis)"
HAIKU_RMS = "jaxnorm.rms_norm(x, scale=full_rank(scale), axis=axis)"
HAIKU_GROUP = "jaxnorm.group_norm(x, groups, scale=full_rank(scale), offset=full_rank(offset), axis=channel_axis)"
HAIKU_INSTANCE = "jaxnorm.instance_norm(x, scale=full_rank(scale), offset=full_rank(offset), axis=channel_axis)"
LLAMA = "jaxnorm.rms_norm(x, epsilon=1e-6) * weight"
GEMMA = 'jaxnorm.rms_norm(x, scale=1 + weight.astype("float32"), epsilon=1e-6)'
GEMMA_4 = "jaxnorm.rms_norm(x, scale=weight, epsilon=1e-6)"


def _recipes():
    for axis in (-1, 1, (1, 2)):
        options, affine = {"axis": axis}, {"create_scale": True, "create_offset": True}
        yield Recipe(KERAS_LAYER, "keras.LayerNormalization", options, options)
        yield Recipe(HAIKU_LAYER, "haiku.LayerNorm", options | affine, options)
        yield Recipe(HAIKU_RMS, "haiku.RMSNorm", options, options)
    for axis in (-1, (1, 2)):
        yield Recipe(KERAS_RMS, "keras.RMSNormalization", {"axis": axis}, {"axis": axis})
    yield Recipe(KERAS_RMS, "keras.RMSNormalization", {"axis": 1}, {"axis": 1, "only_if_square": True})
    yield Recipe(HAIKU_LAYER, "haiku.LayerNorm", {"axis": 1, "param_axis": 1, **affine}, {"axis": 1})
    for axis, groups, layout in [(-1, 2, "channels_last"), (1, 1, "channels_first")]:
        options, names = {"axis": axis, "groups": groups}, {"channel_axis": axis, "groups": groups}
        yield Recipe(KERAS_GROUP, "keras.GroupNormalization", options, options)
        yield Recipe(KERAS_INSTANCE, "keras.GroupNormalization", options | {"groups": -1}, options)
        yield Recipe(HAIKU_GROUP, "haiku.GroupNorm", {"groups": groups, "data_format": layout}, names)
        yield Recipe(HAIKU_INSTANCE, "haiku.InstanceNorm", {"data_format": layout, **affine}, names)
    families = {
        LLAMA: ["llama.LlamaRMSNorm", "t5.T5LayerNorm"],
        GEMMA: ["gemma.GemmaRMSNorm", "gemma2.Gemma2RMSNorm", "gemma3.Gemma3RMSNorm"],
        GEMMA_4: ["gemma3n.Gemma3nRMSNorm", "gemma4.Gemma4RMSNorm"],
    }
    for expression, layers in families.items():
        for dtype in ("float32", "bfloat16"):
            yield from (Recipe(expression, f"transformers.{layer}", dtype=dtype) for layer in layers)


CASES = {
    f"{recipe} on {shape}": (recipe, shape)
    for recipe in _recipes()
    for shape in SHAPES
    # Keras itself fails where its scale does not fit the last axis.
    if len(set(shape)) == 1 or not recipe.names.get("only_if_square")
}


def _drawn(shape, seed, dtype):
    """Small, so that a wrong epsilon shows. RandomState's stream is frozen, so the recording stays valid."""
    values = np.random.RandomState(seed).normal(0.5, 1, shape) * (0.01 if seed == 0 else 1)
    return np.asarray(jnp.asarray(values, dtype))


def _parameters(shapes, dtype):
    return {name: _drawn(shapes[name], seed, dtype) for seed, name in enumerate(sorted(shapes), 1)}


def _keras(recipe, x):
    os.environ["KERAS_BACKEND"] = "jax"
    layer = getattr(importlib.import_module("keras").layers, recipe.layer.split(".")[1])(**recipe.options)
    layer.build(x.shape)
    shapes = {weight.name: tuple(weight.shape) for weight in layer.weights}
    layer.set_weights([_parameters(shapes, recipe.dtype)[name] for name in shapes])
    return shapes, layer(x)


def _haiku(recipe, x):
    import haiku

    model = haiku.transform(lambda x: getattr(haiku, recipe.layer.split(".")[1])(**recipe.options)(x))
    ((module, parameters),) = model.init(None, x).items()
    shapes = {name: value.shape for name, value in parameters.items()}
    return shapes, model.apply({module: _parameters(shapes, recipe.dtype)}, None, x)


def _transformers(recipe, x):
    import torch

    def tensor(array):
        return torch.tensor(np.float32(array)).to(getattr(torch, recipe.dtype))

    _, family, name = recipe.layer.split(".")
    layer = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)(x.shape[-1])
    shapes = {"weight": x.shape[-1:]}
    layer.weight.data = tensor(_parameters(shapes, recipe.dtype)["weight"])
    return shapes, layer(tensor(x)).detach().float()


def agrees(name, answer):
    """To five digits in float32. In 16 bits nearly every value is equal: a tie may round either way."""
    recipe, shape = CASES[name]
    x = jnp.asarray(_drawn(shape, 0, recipe.dtype))
    names = {"jaxnorm": jaxnorm, "x": x, "full_rank": lambda array: jax.lax.broadcast_to_rank(array, x.ndim)}
    with jax.numpy_rank_promotion("allow"):
        y = eval(recipe.expression, names | recipe.names | _parameters(answer["shapes"], recipe.dtype))
    y, expected = np.float32(y).ravel(), np.float32(answer["y"])
    if recipe.dtype == "float32":
        return np.abs(y - expected).max() <= 1e-5 * np.abs(expected).max()
    return np.mean(y == expected) > 0.97 and np.allclose(y, expected, rtol=2**-6, atol=0)


def recorded():
    return json.loads(RECORDING.read_text())


def main():
    answers = {"versions": {name: importlib.metadata.version(name) for name in ("keras", "dm-haiku", "transformers")}}
    for name, (recipe, shape) in CASES.items():
        ask = {"keras": _keras, "haiku": _haiku, "transformers": _transformers}[recipe.layer.split(".")[0]]
        shapes, y = ask(recipe, _drawn(shape, 0, recipe.dtype))
        answers[name] = {"shapes": shapes, "y": [float(f"{value:.9g}") for value in np.asarray(y).ravel()]}
    if wrong := [name for name in CASES if not agrees(name, answers[name])]:
        sys.exit("\n".join(["These differ, so nothing was recorded:", *wrong]))
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in answers.items())
    RECORDING.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"All {len(CASES)} recipes agree.")


if __name__ == "__main__":
    main()
