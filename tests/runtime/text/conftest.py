import pytest

from tests.runtime.text.styles import MARKERS, save_style


@pytest.fixture(scope="session")
def styles(tmp_path_factory):
    """The folder of each style's tokenizer."""
    return {style: save_style(tmp_path_factory.mktemp(style), style) for style in MARKERS}


@pytest.fixture(scope="session")
def auto_tokenizer():
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained
