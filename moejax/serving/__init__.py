"""An OpenAI-compatible HTTP API over the scheduler. It needs the `serve` extra."""
