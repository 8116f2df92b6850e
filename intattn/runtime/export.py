"""A model as the one file that the C API and the verifier page open."""

from pathlib import Path

from .. import tiers
from ..files import replacing
from .checkpoint.lora import AdapterChoice
from .derived import derived_tensors
from .formats.model_file import export_digest, opened_model, whole_tensor, write_model
from .identity import Identity
from .loading import Location, load_parts, replaceable_path


def export_to_file(
    model: Location,
    output: Location,
    *,
    revision: str | None,
    weights: str | None = None,
    precision: str | None = None,
    adapter: AdapterChoice = None,
    tier: str | None,
    threads: int | None,
) -> tuple[Identity, str]:
    """Takes whatever `load` takes, through the same cache. Returns the model, and the export's digest."""
    path = replaceable_path(output)
    with replacing(path) as file:  # opened first, so that a bad path costs no download
        identity = load_parts(
            model, revision=revision, weights=weights, precision=precision, adapter=adapter, tier=tier, threads=threads
        ).identity
        if identity.source is None:
            raise ValueError("the conversion could not be cached: set INTATTN_CACHE, or export a converted file")
        with opened_model(Path(identity.source)) as reader:
            tensors = reader.read(whole_tensor, tiers.thread_count(threads))
        config, text = reader.config, reader.text
        derived = derived_tensors(config, text)
        digest = write_model(
            file,
            config,
            tensors | derived,
            text,
            name=identity.name,
            revision=identity.revision,
            adapter=identity.adapter,
            precision=identity.precision,
        )
    written = identity._replace(digest=digest, source=str(path.absolute())).with_amendments(text.amendments)
    return written, export_digest(digest, derived)
