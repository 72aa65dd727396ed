"""An engine that runs a small Llama-style model on the CPU, in NumPy."""
