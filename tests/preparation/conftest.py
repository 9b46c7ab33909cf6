from tests.data.conftest import cache  # noqa: F401
