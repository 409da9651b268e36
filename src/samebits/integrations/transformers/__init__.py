"""`patch` gives a transformers model the engine's bits. Importing this registers and changes nothing."""

from samebits.integrations.transformers.logprobs import token_logprobs
from samebits.integrations.transformers.patching import patch

__all__ = ["patch", "token_logprobs"]
