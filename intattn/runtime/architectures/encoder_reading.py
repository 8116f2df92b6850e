"""From a parsed config.json to an encoder's body and classifier. What is not supported is refused by name."""

from ...checks import integer
from ..tables.limits import MAX_HIDDEN, MAX_POSITIONS
from .encoder_config import DenseSpec, shape_around
from .encoder_family import Classifier, EncoderFamily, require
from .families import ENCODER_FAMILIES, FAMILIES
from .family import Family, Settings
from .reading import read_body, unsupported
from .wrappers import is_wrapper, text_settings, wrapped

_DECODER_CLASSIFIER = Classifier("last", activation=None, scorer_bias=False)


def is_classifier(settings: Settings) -> bool:
    return "ForSequenceClassification" in str(settings.get("architectures"))


def _body_settings(settings: Settings) -> Settings:
    return text_settings(settings) if is_wrapper(settings) else settings


def encoder_family(settings: Settings) -> EncoderFamily:
    """Any language model's family serves too."""
    name = _body_settings(settings).get("model_type")
    if name in list(ENCODER_FAMILIES):
        return ENCODER_FAMILIES[str(name)]
    if name not in list(FAMILIES):
        raise unsupported(name)
    family = FAMILIES[str(name)]
    names = wrapped(family.names) if is_wrapper(settings) else family.names
    names = names._replace(ends=names.ends | {"scorer": "score"}, prefixes=tuple(dict.fromkeys((*names.prefixes, ""))))
    return EncoderFamily(family.model_type, names, family, lambda settings: _DECODER_CLASSIFIER)


def encoder_shape(settings: Settings) -> Settings:
    """The fields of an `EncoderConfig` that describe its body."""
    family, given = encoder_family(settings), {key: value for key, value in settings.items() if value}
    require(given, quantization_config=None, add_cross_attention=None)
    if not family.reads_own_code:
        require(given, auto_map=None)
    if not isinstance(family.body, Family):
        require(given, is_decoder=None, is_causal=None)
        return family.body(settings) | {"family": family.model_type}
    decoder = read_body(family.body, _body_settings(settings))
    return shape_around(decoder) | {"positions": min(decoder.context, MAX_POSITIONS), "pad_token": -1}


def classifier_fields(settings: Settings, hidden: int) -> Settings:
    """Those of its head, but for its `output`."""
    family, labels = encoder_family(settings), _labels(settings)
    kind = family.classifier(settings)
    fields: Settings = {"pooling": kind.pooling, "dimensions": len(labels)}
    if family.predates_even8 and len(labels) == 1:  # its released digest covers no more
        return fields
    pooler = [DenseSpec(hidden, kind.activation, kind.pooler_bias, kind.pooler_norm)] if kind.activation else []
    if kind.pooling == "last" and (pad := _body_settings(settings).get("pad_token_id")) is not None:
        fields["pad_token"] = pad
    return fields | {"dense": (*pooler, DenseSpec(len(labels), has_bias=kind.scorer_bias)), "labels": labels}


def _labels(settings: Settings) -> tuple[str, ...]:
    if not (named := settings.get("id2label")):
        count = integer(settings.get("num_labels", 2), "num_labels", 1, MAX_HIDDEN)
        return tuple(f"LABEL_{index}" for index in range(count))
    if not isinstance(named, dict) or (len(named) > 1 and named.keys() != set(map(str, range(len(named))))):
        raise ValueError(f"id2label must name each id from 0, not {named!r:.60}")
    integer(len(named), "the number of labels", 1, MAX_HIDDEN)
    return tuple(str(named[key]) for key in sorted(named, key=lambda key: (len(key), key)))
