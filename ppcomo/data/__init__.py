"""Data sets, transforms and batches: numpy in, numpy out."""
