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

    def recording_kept(codes, q, k, v, sight, scoring):
        seen.append(((q, k, v), sight.arguments() | scoring._asdict()))
        return attend_kept(codes, q, k, v, sight, scoring)

    from intattn.integrations import transformers_codes

    attend_kept = transformers_codes.KeptCodes.attend
    monkeypatch.setattr(transformers_codes, "attention", recording)
    monkeypatch.setattr(transformers_codes.KeptCodes, "attend", recording_kept)
    return seen
