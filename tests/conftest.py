import pytest

import intattn
from tests.checkpoints import save_llama


@pytest.fixture(scope="session", autouse=True)
def _private_model_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("INTATTN_CACHE", str(tmp_path_factory.mktemp("converted")))
        yield


@pytest.fixture(scope="session")
def smol():
    """The default model, loaded. Tests that use it carry the `hub` mark."""
    return intattn.load()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small llama checkpoint with a tokenizer. Copy it before changing it."""
    return save_llama(tmp_path_factory.mktemp("tiny"))
