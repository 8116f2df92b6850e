"""What a checkpoint's sentence-transformers files say about its texts, its pooling and its output."""

import re
from typing import Any

from ...checks import integer
from ...files import json_value, read_json_object, read_text
from ..architectures.encoder_config import MAX_DENSE, DenseSpec
from ..architectures.encoder_reading import classifier_fields, is_classifier
from ..tables.limits import MAX_POSITIONS
from .hub import Folder, Subfolder, UnknownFileError

Settings = dict[str, Any]

DROPPED_HEAD = (
    "and a vector would leave out that head. To pool the body alone, save it with sentence-transformers, "
    "whose modules.json then says how"
)

_BODY_NAMES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
# Of the body's settings: those that are followed, and those that change no result.
_BODY_KEYS = ("max_seq_length", "do_lower_case", "unpad_inputs")
_OTHER_HEADS = ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")
_PLACE = re.compile(r"\w[\w.-]{0,99}")
_VECTOR = "sentence_embedding"
_ORDER = re.compile(r"(Transformer (Pooling (Dense )*(Normalize )?)?)?")
_POOLINGS = {"mean": "mean", "mean_tokens": "mean", "max": "max", "max_tokens": "max"}
_POOLINGS |= {"cls": "first", "cls_token": "first", "lasttoken": "last"}
_DENSE_ACTIVATIONS = {"Identity": "none", "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu", "SiLU": "silu"}
_ACTIVATIONS = {"Identity": "logit", "Sigmoid": "sigmoid"}


class Modules:
    """A checkpoint that has none of these files is pooled by its mean, unless it has a classifier."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.filenames: list[str] = []  # all that were looked for
        modules = self._listed()
        self._paths, self.dense_places = dict(modules), [place for kind, place in modules if kind == "Dense"]
        self.names_pooling = "Pooling" in self._paths
        place = self._paths.get("Transformer", "")
        if place not in ("", ".") and not _PLACE.fullmatch(place):
            raise ValueError(f"unsupported Transformer module in the folder {place!r:.100}")
        self._body = "" if place in ("", ".") else f"{place}/"
        self.body = Subfolder(folder, place) if self._body else folder  # with its config, weights and tokenizer

    def in_body(self, filename: str) -> str:
        return self._body + filename

    def fields(self, config: Settings, shape: Settings) -> Settings:
        """Those of an `EncoderConfig`, from the `shape` of its body. `config` is the parsed config.json."""
        paths, overall = self._paths, self._read("config_sentence_transformers.json")
        classes = str(config.get("architectures"))
        classifies = not self.names_pooling and is_classifier(config)
        if overall.get("model_type") not in (None, "SentenceTransformer", "CrossEncoder"):
            raise ValueError(f"unsupported sentence-transformers model_type {overall['model_type']!r:.60}")
        if not self.names_pooling and any(head in classes for head in _OTHER_HEADS):
            raise ValueError(f"its architecture is {classes:.80}, {DROPPED_HEAD}")
        fields = shape | self._text_fields(shape, classifies) | _prompt_fields(overall)
        width = integer(shape["hidden"], "hidden_size", 1, 2**31)
        if classifies:
            fields |= classifier_fields(config, width)
            return fields | {"output": _classifier_output(config, overall, fields["dimensions"])}
        if paths and "Pooling" not in paths:
            raise ValueError("modules.json names no Pooling module")
        dense = []
        for place in self.dense_places:
            dense.append(self._dense(place, width))
            width = dense[-1].outputs
        return fields | {
            "pooling": self._pooling(paths["Pooling"]) if paths else "mean",
            "dense": tuple(dense),
            "output": "unit_vector" if "Normalize" in paths and self._normalizes(paths["Normalize"]) else "vector",
            "dimensions": min(integer(overall.get("truncate_dim") or width, "truncate_dim", 1, 2**31), width),
        }

    def _read(self, filename: str, is_rare: bool = False) -> Settings:
        """Offline, a rare file counts as absent unless it is known to exist."""
        self.filenames.append(filename)
        try:
            path = self._folder.find(filename)
        except UnknownFileError:
            if not is_rare:
                raise
            path = None
        return read_json_object(path) if path else {}

    def _listed(self) -> list[tuple[str, str]]:
        """Each module's class and folder."""
        self.filenames.append("modules.json")
        modules, order = [], ""
        for kind, place in _named_modules(self._folder):
            modules.append((kind.split(".")[-1], place))
            order += f"{modules[-1][0]} "
            if not kind.startswith("sentence_transformers.") or not _ORDER.fullmatch(order):
                supported = "Transformer, Pooling, any Dense, Normalize"
                raise ValueError(f"unsupported module {kind!r:.100}; supported, in this order: {supported}")
            integer(order.count("Dense"), "the number of Dense modules", 0, MAX_DENSE)
        return modules

    def _text_fields(self, shape: Settings, classifies: bool) -> Settings:
        bodies = (
            self._read(self.in_body(f"sentence_{name}_config.json"), is_rare=name != "bert") for name in _BODY_NAMES
        )
        body: Settings = next(filter(None, bodies), {})
        tokenizer = self._read(self.in_body("tokenizer_config.json"))
        for key, value in body.items():
            if value and key not in _BODY_KEYS and value != _usual_body(classifies).get(key):
                raise ValueError(f"unsupported sentence-transformers setting {key} = {value!r:.200}")
        if tokenizer.get("truncation_side", "right") != "right":
            raise ValueError(f"unsupported setting truncation_side = {tokenizer['truncation_side']!r:.40}")
        positions = shape["positions"] - shape["pad_token"] - 1
        length = body.get("max_seq_length") or tokenizer.get("model_max_length") or positions
        if not isinstance(length, int | float):  # a tokenizer with no limit says 1e30
            raise ValueError(f"the maximum length must be a number, not {length!r:.40}")
        fields = {"max_tokens": min(positions, length), "lower_case": bool(body.get("do_lower_case"))}
        if body.get("max_seq_length") and length > positions and _has_endless_positions(shape):
            fields |= dict.fromkeys(("max_tokens", "positions"), min(length, MAX_POSITIONS))
        return fields

    def _module_settings(self, place: str, is_rare: bool = False) -> Settings:
        return self._read(f"{place}/config.json", is_rare) if _PLACE.fullmatch(place) else {}

    def _normalizes(self, place: str) -> bool:
        """It may be set to work on something else, which leaves the pooled vector as it is."""
        settings = self._module_settings(place, is_rare=True)
        source = settings.get("module_input_name", _VECTOR)
        target = settings.get("module_output_name") or source
        if target == _VECTOR != source:
            raise ValueError(f"unsupported Normalize module, with module_input_name = {source!r:.60}")
        return target == _VECTOR

    def _dense(self, place: str, inputs: int) -> DenseSpec:
        if not (settings := self._module_settings(place)):
            raise ValueError(f"its Dense module has no settings in {place + '/config.json'!r:.120}")
        only = {"in_features": inputs, "use_residual": False} | {
            f"module_{end}put_name": _VECTOR for end in ("in", "out")
        }
        for key, value in only.items():
            if (settings.get(key) or value) != value:
                raise ValueError(f"unsupported Dense module, with {key} = {settings[key]!r:.60}")
        named = str(settings.get("activation_function", "torch.nn.Tanh"))
        if not named.startswith("torch.") or (activation := _DENSE_ACTIVATIONS.get(named.split(".")[-1])) is None:
            raise ValueError(f"unsupported Dense activation {named!r:.80}; supported: {', '.join(_DENSE_ACTIVATIONS)}")
        return DenseSpec(settings.get("out_features", 0), activation, bool(settings.get("bias", True)))

    def _pooling(self, place: str) -> str:
        if not (settings := self._module_settings(place)):
            raise ValueError(f"its Pooling module has no settings in {place + '/config.json'!r:.120}")
        flags = (key for key, value in settings.items() if key.startswith("pooling_mode_") and value)
        named = settings.get("pooling_mode") or [flag.removeprefix("pooling_mode_") for flag in flags] or "mean"
        mode = " + ".join(map(str, named)) if isinstance(named, list) else str(named)
        if mode not in _POOLINGS:
            raise ValueError(f"unsupported pooling {mode!r:.100}; supported: mean, max, cls, lasttoken")
        if settings.get("include_prompt", True) or _POOLINGS[mode] == "last":
            return _POOLINGS[mode]
        if _POOLINGS[mode] == "first":  # which token that is depends on the version of sentence-transformers
            raise ValueError("unsupported pooling 'cls' with include_prompt = False")
        return f"{_POOLINGS[mode]}_after_prompt"


def _named_modules(folder: Folder) -> list[tuple[str, str]]:
    if (path := folder.find("modules.json")) is None:
        return []
    listed = json_value(read_text(path), str(path))
    try:
        return [(str(module["type"]), str(module["path"])) for module in listed]
    except (LookupError, TypeError):
        raise ValueError(f"{path} is not a JSON list of modules, each with a type and a path") from None


def names_a_pooling(folder: Folder) -> bool:
    """Offline, modules.json counts as absent unless it is known to exist."""
    try:
        return any(kind.endswith(".Pooling") for kind, _ in _named_modules(folder))
    except UnknownFileError:
        return False


def _has_endless_positions(shape: Settings) -> bool:
    """sentence-transformers lets `max_seq_length` pass the config's, which RoPE allows."""
    decoder = shape.get("decoder")
    return not (decoder.learned_positions or decoder.long_context) if decoder else "rope" in shape


def _usual_body(classifies: bool) -> Settings:
    """What sentence-transformers saves for a body that takes plain text, and gives its last layer or its score."""
    return {
        "transformer_task": "sequence-classification" if classifies else "feature-extraction",
        "modality_config": {
            "text": {"method": "forward", "method_output_name": "logits" if classifies else "last_hidden_state"}
        },
        "module_output_name": "scores" if classifies else "token_embeddings",
    }


def _prompt_fields(overall: Settings) -> Settings:
    prompts, name = overall.get("prompts") or {}, overall.get("default_prompt_name")
    if not isinstance(prompts, dict):
        raise ValueError("prompts must map names to text")
    if name is not None and name not in list(prompts):
        raise ValueError(f"default_prompt_name {name!r:.40} is not one of its prompts")
    prompts = {key: "" if text is None else text for key, text in prompts.items()}
    return {"prompts": prompts, "default_prompt": prompts.get(name, "")}


def _classifier_output(config: Settings, overall: Settings, labels: int) -> str:
    """With one label, as sentence-transformers scores it; with more, as transformers' pipeline does."""
    nested = config.get("sentence_transformers")
    named = overall.get("activation_fn") or (nested.get("activation_fn") if isinstance(nested, dict) else None)
    activation = str(
        named or config.get("sbert_ce_default_activation_function") or ["Identity", "Sigmoid"][labels == 1]
    )
    if (kind := _ACTIVATIONS.get(activation.split(".")[-1])) is None:
        raise ValueError(f"unsupported activation {activation!r:.80}; supported: {', '.join(_ACTIVATIONS)}")
    if labels == 1:
        return kind
    outputs = {"single_label_classification": "softmax", "multi_label_classification": "sigmoids"}
    if (problem := config.get("problem_type")) is None:
        return "sigmoids" if kind == "sigmoid" else "softmax"
    if problem not in list(outputs):
        raise ValueError(f"unsupported problem_type {problem!r:.40} with {labels} outputs, which are no probabilities")
    return outputs[problem]
