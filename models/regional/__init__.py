"""The regional model, and the places and homes that it reads."""
