"""How to sum, and what to write to memory: plainly, on a CPU and on a GPU. The results agree up to rounding."""
