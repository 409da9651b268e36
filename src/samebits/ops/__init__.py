"""The public ops. Each validates and plans once for a set of shapes, then only launches."""
