"""Guesses at a sequence's next tokens. A guess never changes a result, only how soon it comes.

Drafters work on the device, inside the step's graphs. What they keep of a sequence is stored by page id in a
cache group, so it is shared, evicted and recomputed along with the model's own cache.
"""
