"""What a loaded model and a loaded encoder both say about themselves."""

from .engine.encoder_engine import EncoderEngine
from .engine.engine import Engine
from .identity import Identity


class Loaded:
    _engine: Engine | EncoderEngine
    _identity: Identity

    @property
    def name(self) -> str:
        return self._identity.name

    @property
    def revision(self) -> str | None:
        return self._identity.revision

    @property
    def digest(self) -> str:
        return self._identity.digest

    @property
    def full_digest(self) -> str:
        """The one to pin a model by. It is `digest`, unless the tokenizer has amendments that `digest` leaves out."""
        return self._identity.full_digest or self.digest

    @property
    def weights(self) -> str:
        """Their format: "int8", "even8", "fit8", "fit6" or "fit4"."""
        return self._engine.config.weights

    @property
    def precision(self) -> str:
        """How it computes with its weights: "int8" or "fast"."""
        return self._identity.precision

    @property
    def identity(self) -> Identity:
        """For this package's checker. Its interface may change."""
        return self._identity

    @property
    def tier(self) -> str:
        return self._engine.tier.name

    @property
    def threads(self) -> int:
        return self._engine.threads

    def _prepare_pickle(self) -> None:
        from .loading.loader import prepare_pickle

        prepare_pickle(self._identity)
