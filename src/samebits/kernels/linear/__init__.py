"""The kernels of `linear`."""
