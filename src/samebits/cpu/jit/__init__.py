"""The CPU back end's inner loops. Importing one compiles it with numba, so callers wait until first use.

They take addresses, and strides in bytes. The order of every sum is written out here, so their bits follow
neither the compiler nor the threads, and of the processor only `vectors.PAIRS`.
"""
