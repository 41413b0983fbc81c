from __future__ import annotations

import logging

from apex._logging import _library_root_logger


def get_transformer_logger(name: str) -> logging.Logger:
    """The logger of the package that holds the module `name`."""
    return logging.getLogger(name.rsplit(".", 1)[0])


def set_logging_level(verbosity: int | str) -> None:
    _library_root_logger.setLevel(verbosity)
