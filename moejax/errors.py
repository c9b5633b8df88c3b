"""The exceptions that moejax raises."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

T = TypeVar("T")


class InputError(ValueError):
    """Something given to moejax cannot be used. The message names the cause."""


class TooLongError(InputError):
    """A text has more tokens than its limit allows."""


class HostError(RuntimeError):
    """A job that a device gave the host failed, or did not end in time."""


class OptionError(InputError):
    """`option` names the part of a request that is at fault, such as "messages" or "top_p"."""

    index: int | None = None  # Of the prompt, if the fault is one prompt's.

    def __init__(self, message: str, option: str = "prompt") -> None:
        super().__init__(message)
        self.option = option


class ContextError(OptionError):
    """A prompt leaves no room in the context."""


@contextlib.contextmanager
def blaming(option: str) -> Iterator[None]:
    """Makes an `OptionError` of an `InputError` that names no option yet."""
    try:
        yield
    except OptionError:
        raise
    except InputError as error:
        raise OptionError(str(error), option) from None


@contextlib.contextmanager
def naming_prompt(index: int, count: int) -> Iterator[None]:
    """Makes a refusal say which of `count` prompts is at fault."""
    try:
        with blaming("prompt"):
            yield
    except OptionError as error:
        error.index = index
        if count > 1:
            error.args = (f"prompt {index} (counting from 0): {error}",)
        raise


def validated(kind: type[T], data: Any, origin: object) -> T:
    """Builds a pydantic model or a dataclass from parsed data, or names the first bad field."""
    import pydantic  # Not at the top: `moejax --help` imports this module.

    try:
        return pydantic.TypeAdapter(kind).validate_python(data)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        if first["type"] == "missing":
            raise InputError(f"{origin}: {field} is missing") from None
        found = f"{field} = {first['input']!r:.60} is not supported: " if field else ""
        raise InputError(f"{origin}: {found}{first['msg'].removeprefix('Value error, ')}") from None
