"""How jax2onnx converts every operation. `plugin` is imported only while jax2onnx is."""
