"""What JAX and its callers need around the mathematics: arguments, the primitive and sharding."""
