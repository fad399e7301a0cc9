from tests.runpod.conftest import runpod

__all__ = ["runpod"]
