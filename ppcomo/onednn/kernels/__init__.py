"""The kernels that oneDNN lacks, written in Python and turned into vector code by `jit`."""
