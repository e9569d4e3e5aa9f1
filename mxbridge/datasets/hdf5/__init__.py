"""HDF5 files as Gluon datasets."""

from .dataset import HDF5Dataset

__all__ = ["HDF5Dataset"]
