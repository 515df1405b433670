from pathlib import Path

import pytest
import yaml

from deploy.tools import Clients, free_port


@pytest.fixture(scope="session")
def clients(tmp_path_factory):
    """With no cluster behind them."""
    return Clients(tmp_path_factory.mktemp("clients"), free_port())


@pytest.fixture
def every_option():
    return yaml.safe_load((Path(__file__).parent / "every_option.yaml").read_text())
