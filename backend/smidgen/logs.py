"""Where the log goes when the program has made no choice of its own."""

import logging


def show_logs() -> None:
    logger = logging.getLogger("smidgen")
    if not logger.hasHandlers():
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
        logger.setLevel(logging.INFO)
