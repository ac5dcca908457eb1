"""Sparse users × items tables: their ids, the files they come from, and hold-outs."""
