"""The kernels of `sample` and `logprobs`."""
