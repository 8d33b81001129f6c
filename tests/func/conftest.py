import pytest


@pytest.fixture(autouse=True)
def interpreted(request, monkeypatch):
    """Only the tests that ask for it pay for compiling."""
    if "compiled" not in request.node.name:
        monkeypatch.setenv("BOAT_MS_FUSE", "0")
