import pytest

from tests.sdk import stand_in


@pytest.fixture
def sdk():
    """The stand-in SDK, chosen as the backend for this test."""
    with stand_in.in_use() as package:
        yield package
