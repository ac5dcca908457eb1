"""The stack: its members, the weights that held-out pairs give them, and the blend that is served."""
