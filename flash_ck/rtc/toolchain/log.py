"""The library's logger. FLASH_CK_LOG=1 prints its messages; otherwise they follow the program's own logging set-up."""

import logging
import os

logger = logging.getLogger("flash_ck")

if os.environ.get("FLASH_CK_LOG", "0") not in ("", "0"):
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("flash_ck: %(message)s"))
    logger.addHandler(_handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
