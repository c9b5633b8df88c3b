"""A server's options and limits. docs/serving.md explains them."""

import dataclasses

from moejax.errors import InputError

MAX_ALTERNATIVES = 20
MAX_LOGPROBS = 2**20  # In one response, with the alternatives.
MAX_HELD_BYTES = 64 * 2**20  # Of the bodies of all requests together.
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
BODY_SECONDS = 30  # For a request's body to arrive.
KEEP_ALIVE_SECONDS = 5  # The longest silence in a stream.
UNREAD_SECONDS = 60  # A client that takes nothing for so long is dropped,
PARTING_SECONDS = 2  # or for so long, once the server is stopping.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    name: str | None = None
    gate: str | None = None
    draft: str | None = None
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = dataclasses.field(default=None, repr=False)
    origins: tuple[str, ...] = ()
    sequences: int = 16
    chunk: int = 128
    run_seconds: float = 0.1
    cache_tokens: int | None = None
    context: int | None = None
    max_tokens: int = 4096
    max_queue: int = 256
    max_body_bytes: int = 4 * 2**20
    grace: int = 600

    def __post_init__(self) -> None:
        if not self.run_seconds >= 0:
            raise InputError(f"run_seconds must be 0 or more, not {self.run_seconds}")
        if self.api_key is not None and not self.api_key.strip():
            raise InputError("the API key is empty; give a key, or leave it out")
