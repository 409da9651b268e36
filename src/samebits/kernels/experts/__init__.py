"""The kernels of `experts`, `route` and `topk`."""
