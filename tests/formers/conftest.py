import pytest

from paddle_muon import compat


@pytest.fixture
def installed():
    compat.install()
    yield
    compat.uninstall()
