"""The Gluon kernel for tall tiles of queries, whose warps each have one job. It needs Hopper."""
