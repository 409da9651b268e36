"""The kernels of a decode step with drafts."""
