"""The CPU back end.

A row's bits depend on that row alone here too. Products and attention run the compiled loops of `jit`, other
sums go along one row or in a fixed order, and the rest is elementwise.
"""
