import pytest

from tests.web.site import PLAIN, SERVED, Site


@pytest.fixture(params=[*PLAIN, *SERVED])
def site(request, tmp_path):
    protocol, is_served = request.param
    return Site(protocol, tmp_path / "db", is_served)
