"""The ops in plain torch: the CPU back end, and on float64 inputs a test oracle.

A row's bits depend on that row alone here too. Sums use `fixed.py`, and the rest is elementwise.
"""
