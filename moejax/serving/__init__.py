"""OpenAI's and Anthropic's HTTP APIs over the scheduler. It needs the `serve` extra."""
