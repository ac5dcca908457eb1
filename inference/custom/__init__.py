"""A plain program as something to fit: by the compiler, by its own q and updates, or by a generic method."""
