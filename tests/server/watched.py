"""A Predictor whose kernels seem to have fallen back, among libraries that log in their own ways."""

import logging
import os
import time
import warnings

from hooks import Hooked

FALLBACKS = ['attention: triton raised "no PTX"\non this driver', "norm: triton gave wrong numbers"]


class Watched(Hooked):
    def load(self):
        super().load()
        self.engine.info.fallbacks.extend(FALLBACKS)
        logging.getLogger("transformers").warning("from transformers")
        logging.getLogger("huggingface_hub").warning("from the hub")
        warnings.warn("a warning", stacklevel=1)
        stats = self.engine.stats

        def stats_once_unstuck(timeout):
            """As in a step that does not end. A worker that is stopped by a signal would be restarted at once."""
            while os.path.exists(os.environ["STUCK_FILE"]):
                time.sleep(0.05)
            return stats(timeout)

        self.engine.stats = stats_once_unstuck
