"""The Gluon kernel for many rows of x, which needs Hopper."""
