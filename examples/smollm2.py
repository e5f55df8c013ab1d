"""Run a pretrained decoder with jaxnorm's RMS norm, and compare its logits with PyTorch's. Run it with `make port`."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import jaxnorm

NAME, TOLERANCE = "HuggingFaceTB/SmolLM2-135M-Instruct", 1e-4


def logits_of(weights, tokens, config):
    def norm(x, name):
        return jaxnorm.rms_norm(x, epsilon=config.rms_norm_eps) * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def rotated(heads):
        half = heads.shape[-1] // 2
        angles = np.outer(np.arange(len(heads)), config.rope_parameters["rope_theta"] ** (-np.arange(half) / half))
        cos, sin, a, b = np.cos(angles)[:, None], np.sin(angles)[:, None], heads[..., :half], heads[..., half:]
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    x = weights["model.embed_tokens.weight"][tokens]
    for layer in (f"model.layers.{index}" for index in range(config.num_hidden_layers)):
        y = norm(x, f"{layer}.input_layernorm")
        query, key, value = (
            linear(y, f"{layer}.self_attn.{n}_proj").reshape(len(x), -1, config.head_dim) for n in "qkv"
        )
        heads = jax.nn.dot_product_attention(rotated(query), rotated(key), value, is_causal=True)
        x += linear(heads.reshape(len(x), -1), f"{layer}.self_attn.o_proj")
        y = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = linear(y, f"{layer}.mlp.gate_proj"), linear(y, f"{layer}.mlp.up_proj")
        x += linear(jax.nn.silu(gate) * up, f"{layer}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "lm_head")


def main():
    jax.config.update("jax_default_matmul_precision", "highest")
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32),
        AutoTokenizer.from_pretrained(NAME),
    )
    tokens = tokenizer("The capital of France is Paris, and the capital of Italy is", return_tensors="pt").input_ids
    expected = model(tokens).logits[0].detach().numpy()
    weights = {name: value.numpy() for name, value in model.state_dict().items()}
    logits = jax.jit(lambda *arrays: logits_of(*arrays, model.config))(weights, tokens[0].numpy())
    error = np.abs(logits - expected).max() / np.ptp(expected)
    print(f"Logits: within {error:.1e} of PyTorch's, relative to the range")
    print("The next word:", tokenizer.decode(int(logits[-1].argmax())))
    if not error <= TOLERANCE:
        sys.exit(f"That is more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
