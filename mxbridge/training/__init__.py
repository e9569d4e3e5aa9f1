"""Training on several devices, in slices where a batch does not fit."""
