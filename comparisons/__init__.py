"""Judging fits against one another."""
