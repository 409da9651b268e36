"""One decoder, driven by a frozen spec. Nothing here knows a checkpoint format."""
