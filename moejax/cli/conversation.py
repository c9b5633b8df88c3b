"""The turns of `chat`."""

import signal
import sys
from typing import Any

from moejax.cli import terminal
from moejax.errors import InputError
from moejax.model import Model
from moejax.text.reply import Reply


class Conversation:
    def __init__(
        self, model: Model, gate: str | None, system: str | None, options: dict[str, Any]
    ) -> None:
        self._model, self._options, self._context = model, options, model.new_context(gate)
        self._opening = [{"role": "system", "content": system}] if system else []
        self._messages: list[dict[str, Any]] = self._opening
        self._reply: Reply | None = None
        self._is_typed = sys.stdin.isatty()
        self._is_replying = self._is_stopping = self._was_stopped = False

    def hold(self) -> None:
        previous = signal.signal(signal.SIGINT, self._interrupt)
        try:
            for given in terminal.typed_messages() if self._is_typed else terminal.piped_messages():
                if (text := given.strip()) == "/exit":
                    return
                if text == "/clear":
                    self._messages = self._opening
                elif text:
                    self._turn([*self._messages, {"role": "user", "content": text}])
        finally:
            signal.signal(signal.SIGINT, previous)

    def _turn(self, asked: list[dict[str, Any]]) -> None:
        self._reply, self._is_stopping = None, False
        try:
            self._is_replying = True
            self._reply = self._model.stream(asked, gate=self._context, **self._options)
            terminal.show(self._reply, lambda: self._is_stopping)
            self._is_replying = False
        except KeyboardInterrupt:
            if not self._is_typed and self._was_stopped:
                raise
        except InputError as error:
            if not self._is_typed:
                raise
            print(f"error: {error} (/clear starts anew)", file=sys.stderr)
            return
        finally:
            self._is_replying = False
        if self._reply and (self._reply.answer or not self._is_stopping):
            self._messages = [*asked, self._reply.message]
        if self._is_stopping:
            self._was_stopped, forgotten = True, self._messages[:-1] != asked
            print("(stopped" + "; that message is forgotten" * forgotten + ")", file=sys.stderr)

    def _interrupt(self, *_: object) -> None:
        """Ctrl-C stops a reply. With piped input it does so once, and else ends the program."""
        if not self._is_typed and (self._was_stopped or not self._is_replying):
            raise KeyboardInterrupt
        if self._is_replying:
            # Breaking into a step loses the cache, so a reply that flows is left after its step.
            can_wait = self._reply and self._reply.token_ids and not self._is_stopping
            self._is_stopping = True
            if not can_wait:
                self._is_replying = False
                raise KeyboardInterrupt
