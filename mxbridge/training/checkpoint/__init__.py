"""``fit(checkpoint=...)``. ``docs/checkpoints.rst`` describes its use and its format."""
