"""Proofs of hand-written updates, from the declared program alone."""
