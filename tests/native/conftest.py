from functools import cache

import pytest

from intattn.golden.models import export_small_model
from intattn.runtime.loading.files import export_to_file
from tests.native.browser import built_page, opened_page


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """Gives the exported file of a family's small model, which has no tokenizer."""

    @cache
    def small(family, weights="int8", precision="int8", **settings):
        path = tmp_path_factory.mktemp("small") / "model.safetensors"
        return export_small_model(path, family, weights, precision, **settings)

    return small


@pytest.fixture(scope="session")
def export(tmp_path_factory):
    @cache
    def export(model, precision=None):
        path = tmp_path_factory.mktemp("export") / "modèle.safetensors"
        export_to_file(model, path, revision=None, precision=precision, tier=None, threads=None)
        return path

    return export


@pytest.fixture(scope="session")
def page_file(tmp_path_factory):
    return built_page(tmp_path_factory.mktemp("verifier"))


@pytest.fixture(scope="module")
def verifier(page_file):
    with opened_page(page_file) as verifier:
        yield verifier
