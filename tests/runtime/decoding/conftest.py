import pytest

from intattn.runtime.decoding.speculation import PassCost, _lead_by_model


@pytest.fixture
def always_drafting(monkeypatch):
    """Drafts follow the clock, so their cost is fixed here."""
    monkeypatch.setattr(PassCost, "observe", lambda cost, *_: vars(cost).update(plain=1.0, per_draft=0.0))
    monkeypatch.setattr(
        "intattn.runtime.decoding.speculation._lead_by_model", lambda *given: 9 * _lead_by_model(*given)
    )
