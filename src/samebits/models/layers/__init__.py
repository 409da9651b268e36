"""The one definition of a decoder layer, which the engine and the integrations all run."""
