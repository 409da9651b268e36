"""Triton device code. Nothing here validates its arguments: `samebits.ops` does."""
