"""The regional model's updates, its start and its tag affinity."""
