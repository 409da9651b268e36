"""An OpenAI-compatible HTTP server over one `LLM`. All but `limits` needs the `server` extra."""
