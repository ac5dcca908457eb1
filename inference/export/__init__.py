"""A fit as labelled tables, and for ArviZ."""
