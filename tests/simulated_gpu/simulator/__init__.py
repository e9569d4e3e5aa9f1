"""Runs MXNet's real GPU build on stand-ins for NVIDIA's libraries. See ../README.rst."""
