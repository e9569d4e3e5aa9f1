"""Runs a symbol on a batch in slices, with the results of one run over all its rows."""
