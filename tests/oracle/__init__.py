"""What each op computes, in plain float64 torch.

It imports nothing from samebits, so that a mistake in a back end cannot hide by being here too. Inputs are
real values: a test dequantises its weights and caches first.
"""
