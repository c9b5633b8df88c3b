"""The door to transformers. It is imported on first use, quietly, and without torch."""

import functools
import gc
import importlib
import logging
import sys
import threading
import types
from collections.abc import Mapping
from typing import Any

import tokenizers

_GGUF_READER = "transformers.modeling_gguf_pytorch_utils"
_importing = threading.Lock()


def _is_not_about_torch(record: logging.LogRecord) -> bool:
    return "PyTorch" not in str(record.msg)


class _Postponed(types.ModuleType):
    """Stands in for the GGUF reader, with which the tokenizers of 5.17 would import torch."""

    def load_gguf_checkpoint(self, *arguments: Any, **options: Any) -> Any:
        return importlib.import_module(_GGUF_READER).load_gguf_checkpoint(*arguments, **options)


@functools.cache
def transformers() -> Any:
    """The module. Its `Auto` classes are not for use: they import torch, and may run code."""
    loggers = [logging.getLogger(f"transformers{part}") for part in ("", ".utils.import_utils")]
    with _importing:
        postponed, was_collecting = _Postponed(_GGUF_READER), gc.isenabled()
        sys.modules.setdefault(_GGUF_READER, postponed)
        gc.disable()  # Each full collection would walk all of JAX's objects.
        for logger in loggers:
            logger.addFilter(_is_not_about_torch)
        try:
            importlib.import_module("transformers.tokenization_utils_tokenizers")
        finally:
            for logger in loggers:
                logger.removeFilter(_is_not_about_torch)
            if was_collecting:
                gc.enable()
            if sys.modules[_GGUF_READER] is postponed:
                del sys.modules[_GGUF_READER]
    return sys.modules["transformers"]


def configured(vocabulary: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> Any:
    """transformers' tokenizer around `vocabulary`, which gains the tokens that `settings` name.

    `from_pretrained` would fail on a byte-order mark, and open any file that the settings name.
    """
    kind = transformers().TokenizersBackend
    tokenizer = kind.__new__(kind)
    tokenizer._tokenizer = vocabulary  # As its subclasses do. An argument would be parsed again.
    kind.__init__(tokenizer, **settings)
    return tokenizer
