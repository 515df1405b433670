"""`python -m smidgen.model.settings_check FOLDER TASK` prints why a model's settings are refused, or null, as JSON.

The folder needs no weights. The engine runs this before it downloads them, since its own process may not import torch.
"""

import json
import logging
import sys
from pathlib import Path

from smidgen.checkpoint.formats.detection import check_quantization_settings
from smidgen.contracts.config import ModelConfig
from smidgen.errors import CheckpointError, ConfigError
from smidgen.model.config_json import read_spec
from smidgen.model.heads.config_json import read_head_keys


def main() -> None:
    logging.disable()  # each worker says the same things again
    folder = Path(sys.argv[1])
    try:
        if not read_head_keys(folder):
            read_spec(folder, ModelConfig(model=str(folder)).replace(task=sys.argv[2]))
        check_quantization_settings(folder)
    except (CheckpointError, ConfigError) as error:
        print(json.dumps(str(error)))
    else:
        print(json.dumps(None))


if __name__ == "__main__":
    main()
