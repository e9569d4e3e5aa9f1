"""The two adapters: a source as a ``DataIter``, and as a Gluon loader."""
