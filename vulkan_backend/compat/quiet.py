"""Silence for the libraries underneath, which warn about things that a user cannot change."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quiet() -> Iterator[None]:
    """Hide warnings and log records, and leave logging as it was found. Failures still raise."""
    root = logging.getLogger()
    disabled, level, handlers = root.manager.disable, root.level, list(root.handlers)
    logging.disable(max(disabled, logging.ERROR))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)
        # A bare `logging.info(...)` in a library installs a root handler.
        root.handlers[:] = handlers
        root.setLevel(level)
