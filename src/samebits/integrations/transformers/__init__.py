"""`patch` makes a transformers model batch-invariant. Importing this registers and changes nothing."""

from samebits.integrations.transformers.patching import patch

__all__ = ["patch"]
