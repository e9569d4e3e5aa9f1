"""Makes MXNet import on current Pythons, and reports on an installation."""
