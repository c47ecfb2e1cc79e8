"""The log format of the launcher and the workers."""

import logging
import sys


def start_logging(speaker: str) -> None:
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter(f"%(asctime)s {speaker}: %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("finetune_trainer")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
