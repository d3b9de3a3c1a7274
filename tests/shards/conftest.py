from tests.config.conftest import project

__all__ = ["project"]
