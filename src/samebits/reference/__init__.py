"""The ops in plain torch: the CPU back end, and on float64 inputs a test oracle.

A row's bits depend on that row alone here too. Every product is made of BLAS calls of one fixed shape, other
sums go along one row or in a fixed order, and the rest is elementwise.
"""
