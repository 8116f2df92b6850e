import pytest

import intattn


@pytest.fixture
def inference_on_one_thread():
    """torch's threads spin, which is many times slower where tests share their cores."""
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)


@pytest.fixture
def calls(monkeypatch):
    """What reached the engine from transformers: without this, a model that ignored the plug-in would pass."""
    seen = []

    def recording(*tensors, **options):
        seen.append((tensors, options))
        return intattn.attention(*tensors, **options)

    monkeypatch.setattr("intattn.integrations.transformers.attention", recording)
    return seen
