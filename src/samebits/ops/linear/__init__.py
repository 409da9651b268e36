"""`linear`, and the product with a matrix for each head."""
