"""From a model and counts to a `Fit`: closed-form updates, their kernels and drivers, generic methods, saving."""
