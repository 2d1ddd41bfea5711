import pytest

# These start first, so that no worker is left with one of them when the others have finished.
LONGEST = ("test_temporal.py", "test_browser.py", "test_coding.py")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the marks
def pytest_collection_modifyitems(items):
    """One worker runs a whole file, whose tests share servers. The CLIs share nothing."""
    items.sort(key=lambda item: item.path.name not in LONGEST)
    for item in items:
        if item.path.name != "test_coding.py":
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
