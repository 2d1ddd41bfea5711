import pytest

from tests.a2a.stored import *  # noqa: F403
from tests.store.conftest import where  # noqa: F401

pytestmark = pytest.mark.slow
