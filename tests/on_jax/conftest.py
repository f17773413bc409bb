from tests.zoo.conftest import seeded  # noqa: F401
