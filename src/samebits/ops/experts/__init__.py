"""`experts`, `route` and `topk`."""
