"""These run against the real NeMo AutoModel, and are left out where it is not installed."""
