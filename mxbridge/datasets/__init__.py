"""Datasets that read files. Each is imported when it is first used."""
