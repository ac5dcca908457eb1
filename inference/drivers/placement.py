from zipfact.inference.placement import require_for_cluster  # noqa: F401
