"""New users and new items without a refit."""
