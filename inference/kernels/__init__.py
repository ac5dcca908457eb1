"""The only code that touches stored pairs. Each kernel has a NumPy reference, a numba version and a JAX version."""
