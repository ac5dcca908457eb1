"""Ranking and rating quality on held-out pairs, beside baselines."""
