"""One file of closed-form updates per model: a start, the updates and the objective."""
