"""Calls huggingface_hub, waits out the hub's rate limit, and turns failures into messages."""

import collections
import contextlib
import email.utils
import math
import time
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from moejax.errors import InputError

T = TypeVar("T")
PATIENCE = 900.0  # Seconds of waiting for one call. The hub counts requests over five minutes.
_MOST_WAITS = 6  # For one address.


class UnavailableError(InputError):
    """The hub did not serve a model that an earlier download may still have."""


class RateLimitedError(UnavailableError):
    """The hub asks for a longer wait than the caller allows."""


class _Status429Error(Exception):
    def __init__(self, address: str, seconds: float | None) -> None:
        self.address, self.seconds = address, seconds


def ask_hub(model: str, call: Callable[[], T], patience: float = PATIENCE) -> T:
    """Repeats the call after each 429. The library would wait in only some, and without bound."""
    from huggingface_hub import get_session  # Not at the top: a local model does not need it.

    waits: collections.Counter[str] = collections.Counter()
    while True:
        (hooks := get_session().event_hooks["response"]).append(_stop_at_429)
        try:
            return call()
        except _Status429Error as limit:
            seconds = 2 ** waits[limit.address] if limit.seconds is None else limit.seconds
            waits[limit.address] += 1
        except Exception as error:  # The hub's HTTP client, and so its errors, vary by version.
            raise _explained(model, error) from None
        finally:
            hooks.remove(_stop_at_429)
        problem = f"the hub is limiting requests for {model} (429)"
        if seconds > patience or max(waits.values()) > _MOST_WAITS:
            raise RateLimitedError(
                f"{problem}; run again in {seconds:.0f} s to resume, or raise the limit with"
                " `hf auth login`"
            )
        warnings.warn(f"{problem}; waiting {seconds:.0f} s", stacklevel=2)
        time.sleep(seconds)
        patience -= seconds


def _stop_at_429(response: Any) -> None:
    from huggingface_hub.utils import parse_ratelimit_headers

    if response.status_code != 429:
        return
    limit, after = parse_ratelimit_headers(response.headers), response.headers.get("Retry-After")
    named = [float(limit.reset_in_seconds)] if limit and not limit.remaining else []
    with contextlib.suppress(TypeError, ValueError):
        if after and after.strip().isdigit():
            named.append(float(after))
        else:
            date = email.utils.parsedate_to_datetime(after)
            named.append(math.ceil(date.timestamp() - time.time()))
    request = response.request
    raise _Status429Error(f"{request.method} {request.url.path}", max(1, *named) if named else None)


def _explained(model: str, error: Exception) -> InputError:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return UnavailableError(f"{model} is gated: accept its terms, then run `hf auth login`")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return UnavailableError(f"no model {model!r}: no such folder, and none on the hub")
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(f"the hub has no such revision as {model}")
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    unreachable = isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled)
    unreachable |= any(kind.__name__ == "TransportError" for kind in type(error).__mro__)
    if not (status or unreachable):
        return InputError(f"cannot download {model}: {error}")
    reason = f"the hub answered {status}" if status else "the hub cannot be reached"
    return UnavailableError(
        f"cannot download {model}: it is not a folder or fully in the cache, and {reason};"
        " check its name and the network"
    )
