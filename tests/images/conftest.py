import functools

import pytest

from support.images import write_tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives each family's model, which is written once."""
    return functools.cache(lambda family: write_tiny_model(tmp_path_factory.mktemp(family), family))
