"""The logger "apex", which names the ranks in each record."""

from __future__ import annotations

import logging

from apex.transformer.parallel_state import get_rank_info


class RankInfoFormatter(logging.Formatter):
    """Offers `%(rank_info)s`: the data, tensor, pipeline and virtual rank."""

    def format(self, record: logging.LogRecord) -> str:
        record.rank_info = get_rank_info()
        return super().format(record)


_handler = logging.StreamHandler()
_handler.setFormatter(RankInfoFormatter("%(asctime)s %(levelname)s %(name)s, ranks %(rank_info)s: %(message)s"))
_library_root_logger = logging.getLogger("apex")
_library_root_logger.addHandler(_handler)
_library_root_logger.propagate = False
