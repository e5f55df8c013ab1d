"""The layers that are timed. Shapes are written (N, C, ...), whatever the layout."""

import dataclasses
import functools
import itertools

import numpy as np

ALEXNET = [(96, 55, 55), (256, 27, 27)]
GOOGLENET = [(64, 56, 56), (192, 56, 56)]
RESNET50 = [(8, 64, 112, 112), (8, 256, 56, 56), (32, 128, 28, 28), (32, 1024, 14, 14), (32, 2048, 7, 7)]
LAYOUTS = [True, False]
DTYPES = ["float32", "bfloat16"]
EPSILON = 1e-5


@dataclasses.dataclass(frozen=True)
class Case:
    shape: tuple[int, ...]
    channels_last: bool
    dtype: str = "float32"

    @property
    def axis(self):
        return len(self.shape) - 1 if self.channels_last else 1

    @property
    def stored_shape(self):
        return (self.shape[0], *self.shape[2:], self.shape[1]) if self.channels_last else self.shape

    def __str__(self):
        layout = "NC" if len(self.shape) == 2 else "NHWC" if self.channels_last else "NCHW"
        words = ["x".join(map(str, self.stored_shape)), layout, "bf16" if self.dtype == "bfloat16" else ""]
        return " ".join(word for word in [*words, *self.details()] if word)

    def noise(self, seed, shape=None):
        return _noise(seed, shape or self.stored_shape)


@functools.lru_cache(8)
def _noise(seed, shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@dataclasses.dataclass(frozen=True)
class Lrn(Case):
    radius: int = 2
    beta: float = 0.75
    within_channel: bool = False
    # Far larger than AlexNet's, with which a wrong contestant would still agree.
    alpha = 0.1
    bias = 2.0

    @property
    def window_axes(self):
        return tuple(a for a in range(1, len(self.shape)) if (a != self.axis) == self.within_channel)

    def details(self):
        yield f"r={self.radius}" if self.radius != 2 else ""
        yield f"beta={self.beta}" if self.beta != 0.75 else ""
        yield "within" if self.within_channel else ""

    def inputs(self):
        """The arrays that get a gradient."""
        return [self.noise(0)]


@dataclasses.dataclass(frozen=True)
class BatchNorm(Case):
    kind: str = "alone"  # Or "relu", "residual" (an add and a ReLU), "masked" or "inference".

    def details(self):
        yield "" if self.kind == "alone" else self.kind

    def inputs(self):
        scale, offset = (1 + self.noise(seed, self.shape[1]) / 4 for seed in (2, 3))
        return [self.noise(0), scale, offset, *([self.noise(4)] if self.kind == "residual" else [])]

    def statistics(self):
        return self.noise(5, self.shape[1]), np.exp(self.noise(6, self.shape[1]))

    def mask(self):
        return self.noise(7, tuple(1 if a == self.axis else size for a, size in enumerate(self.stored_shape))) < 1


@dataclasses.dataclass(frozen=True)
class Norm(Case):
    kind: str = "layer"  # Or "RMS", "group" (32 groups) or "instance".
    model: str = ""
    silu: bool = False

    def __str__(self):
        words = [self.model, "x".join(map(str, self.stored_shape)), "" if self.channels_last else "channels first"]
        return " ".join(filter(None, [*words, "bf16" * (self.dtype == "bfloat16"), "SiLU" * self.silu]))

    def inputs(self):
        return [
            self.noise(0),
            *(1 + self.noise(seed, self.shape[1]) / 4 for seed in ((2,) if self.kind == "RMS" else (2, 3))),
        ]

    @property
    def is_decoding(self):
        return self.model.endswith("decoding")


def norm_cases(batch=1):
    """Real models' layers, with their batches multiplied by `batch`."""
    for dtype in DTYPES:
        for kind, model, (n, *rest) in [
            ("layer", "GPT-2", (4, 768, 1024)),
            ("layer", "ViT", (16, 1024, 197)),
            ("layer", "wav2vec2", (8, 512, 499)),
            ("RMS", "Llama", (2, 4096, 512)),
        ]:
            yield Norm((batch * n, *rest), True, dtype, kind, model)
        for last, (kind, model, (n, *rest), silu) in itertools.product(
            LAYOUTS,
            [
                ("group", "U-Net", (2, 320, 64, 64), False),
                ("group", "U-Net", (8, 1280, 16, 16), True),
                ("instance", "wav2vec2", (2, 512, 3199), False),
                ("instance", "style transfer", (4, 128, 64, 64), False),
            ],
        ):
            yield Norm((batch * n, *rest), last, dtype, kind, model, silu)
        yield Norm((8, 768, 1), True, dtype, "layer", "GPT-2 decoding")
        yield Norm((1, 4096, 1), True, dtype, "RMS", "Llama decoding")


def odd_shapes(seed):
    rng = np.random.default_rng(seed)
    for channels_last in LAYOUTS * 2:
        yield tuple(int(rng.integers(low, high)) for low, high in [(3, 24), (20, 300), (9, 60), (9, 60)]), channels_last


def lrn_cases(seed):
    second = (16, *ALEXNET[1])
    for last in LAYOUTS:
        yield from (Lrn((16, *layer), last) for layer in ALEXNET + GOOGLENET)
        yield from (Lrn((16, *layer), last, "bfloat16") for layer in ALEXNET)
        yield from (Lrn((batch, *ALEXNET[1]), last) for batch in (1, 128))
        yield from (Lrn(second, last, beta=beta) for beta in (0.5, 0.6))
        yield from (Lrn(second, last, radius=radius) for radius in (1, 5, 16, 64))
        yield Lrn((16, *GOOGLENET[0]), last, radius=1, within_channel=True)
    yield from itertools.starmap(Lrn, odd_shapes(seed))
    betas = np.random.default_rng(seed).uniform(0.3, 1.2, 4).round(3).tolist()
    yield from (Lrn(*odd, beta=beta) for odd, beta in zip(odd_shapes(seed + 2), betas, strict=True))


def batch_norm_cases(seed):
    for last in LAYOUTS:
        yield from (BatchNorm(shape, last) for shape in [*RESNET50, (1, 256, 56, 56), (128, 256, 14, 14)])
        yield from (BatchNorm(shape, last, "bfloat16") for shape in RESNET50[1:4])
        for kind, dtype in itertools.product(["relu", "residual", "masked", "inference"], ["float32", "bfloat16"]):
            yield BatchNorm(RESNET50[2], last, dtype, kind)
        yield BatchNorm(RESNET50[0], last, kind="inference")
        yield BatchNorm(RESNET50[3], last, "bfloat16", "inference")
    yield from (BatchNorm((batch, 4096), True, dtype) for batch, dtype in [(128, "float32"), (1024, "bfloat16")])
    yield from itertools.starmap(BatchNorm, odd_shapes(seed + 1))


def gpu_cases():
    """For each part of the benchmark, inputs far larger than a GPU's cache, and small ones."""
    grid = list(itertools.product(LAYOUTS, DTYPES))
    alexnet, resnet = (512, *ALEXNET[0]), (128, 256, 56, 56)
    large = {
        # Up to radius 2 the gradient recomputes its taps, but for a general beta in bfloat16. The rest write an array.
        "lrn": [Lrn(alexnet, *point) for point in grid]
        + [Lrn(alexnet, True, dtype, **options) for dtype in DTYPES for options in ({"radius": 3}, {"beta": 0.6})],
        "batch_norm": [BatchNorm(resnet, *point) for point in grid]
        + [BatchNorm(resnet, last, "bfloat16", "relu") for last in LAYOUTS],
        "norms": [case for case in norm_cases(batch=32) if case.model in ("GPT-2", "Llama", "U-Net", "style transfer")],
    }
    small = {
        "lrn": [Lrn((1, *ALEXNET[1]), True, dtype) for dtype in DTYPES],
        "batch_norm": [BatchNorm((8, 512, 7, 7), True, dtype) for dtype in DTYPES],
        "norms": [case for case in norm_cases() if case.is_decoding]
        # Two examples: for one, with channels last, PyTorch 2.13's instance norm has a wrong gradient on CPU.
        + [Norm((2, 320, 16, 16), True, dtype, kind, "small") for dtype in DTYPES for kind in ("group", "instance")],
    }
    return large, small


def shrunk(case):
    """The case with its channels, and few positions."""
    batch, channels, *rest = case.shape
    return dataclasses.replace(case, shape=(min(batch, 2), channels, *(min(size, 4) for size in rest)))
