"""`bench embed`: an encoder's speed beside the int8 peers, and each one's distance from float32."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from importlib.util import find_spec

import numpy as np

from ...backend import Array
from ...runtime.encoder import Encoder
from ..harness import texts
from ..harness.remote import Remote, RemoteError
from ..harness.report import FAST, OURS, STANDINGS, Report
from ..harness.timing import Contestant, wait_until_idle
from ..peers import encoders
from ..peers.libraries import require

# By name: the modules that it needs, and its class.
PEERS = {
    "onnxruntime": (("onnxruntime", "onnx", "sympy", "transformers", "torch"), encoders.OnnxRuntime),
    "openvino": (("openvino", "nncf", "onnx", "transformers", "torch"), encoders.OpenVino),
    "ctranslate2": (("ctranslate2", "transformers", "torch"), encoders.CTranslate),
}
TEXTS = 128
BATCHES = (1, 4, 16)
_LEAST_COSINE = 0.5  # to ours: below it, a peer is computing something else. int8 alone can take MPNet to 0.7

Embed = Callable[[list[str]], Array]


def cosines(first: Array, second: Array) -> Array:
    first, second = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (first.astype(float), second.astype(float)))
    return (first * second).sum(axis=1)


def rank_correlation(first: Array, second: Array) -> float:
    """Spearman's."""
    return float(np.corrcoef(first.argsort().argsort(), second.argsort().argsort())[0, 1])


def run(report: Report, encoder: Encoder, fast: Encoder, parts: Sequence[str], names: Sequence[str]) -> None:
    """`fast` is the same encoder at that precision."""
    if encoder.labels and not encoder.ranks:
        raise ValueError(f"{encoder.name!r} is a classifier, and this measures only embedders and cross-encoders")
    variants = {OURS: encoder} | ({FAST: fast} if fast.precision != encoder.precision else {})
    if encoder.ranks and "speed" in parts:
        report.skipped["speed"] = "the peers only embed"
    with ExitStack() as stack:
        peers = {} if encoder.ranks else dict(_started(report, stack, encoder, names))
        if "speed" in parts and not encoder.ranks:
            _speed(report, variants, peers)
        if "accuracy" in parts and find_spec("sentence_transformers") is None:
            report.skipped["accuracy"] = "sentence_transformers is not installed"
        elif "accuracy" in parts:
            report.progress("Comparing with float32")
            exact = Remote(encoders.Float32, encoder.name, encoder.revision, encoder.ranks)
            stack.enter_context(closing(exact))
            if encoder.ranks:
                _ranking_accuracy(report, variants, exact)
            else:
                _accuracy(report, variants, peers, exact)
            exact.dismiss()
        for peer in peers.values():
            peer.dismiss()


def _started(report: Report, stack: ExitStack, encoder: Encoder, names: Sequence[str]) -> Iterator[tuple[str, Remote]]:
    """The peers that are installed, and agree with us in every setting."""
    for name in names:
        modules, kind = PEERS[name]
        try:
            require(*modules)
            report.progress(f"Starting {name}")
            peer = stack.enter_context(closing(Remote(kind, encoder.name, encoder.revision, report.threads)))
            theirs = (peer.call("embed", texts.QUERIES, *setting, 4) for setting in peer.call("settings"))
            least = min(cosines(vectors, encoder.embed(texts.QUERIES, prompt="")).min() for vectors in theirs)
        except (ValueError, RemoteError) as reason:
            report.skipped[name] = str(reason)
            continue
        if least >= _LEAST_COSINE:
            yield name, peer
        else:
            report.skipped[name] = f"its vectors have a cosine of {least:.3f} to ours"


def _speed(report: Report, variants: dict[str, Encoder], peers: dict[str, Remote]) -> None:
    encoder = variants[OURS]
    table = report.table("speed", f"One token of {encoder.name}, from texts to vectors. {STANDINGS}")
    cases = {f"{TEXTS} mixed texts": [texts.prose(TEXTS)], "one short query": [[query] for query in texts.QUERIES]}
    for case, groups in cases.items():
        tokens = sum(len(text.tokens) for group in groups for text in encoder.tokenize(group, prompt=""))
        contestants = [
            Contestant(name, partial(_embed_each, ours, groups), report.tier, tokens, after=wait_until_idle)
            for name, ours in variants.items()
        ]
        for name, peer in peers.items():
            for form, apart in peer.call("settings"):
                for batch in (size for size in BATCHES if size <= len(groups[0])):
                    setting = f"{form}, batches of {batch}" + (", a thread each" if apart else "")
                    timed, rest = partial(peer.call, "seconds", groups, form, apart, batch), partial(peer.call, "rest")
                    contestants.append(Contestant(name, timed, setting, tokens, after=rest, times_itself=True))
        report.standings(table, {"case": case, "tokens": tokens // len(groups)}, report.race(case, contestants))


def _embed_each(encoder: Encoder, groups: list[list[str]]) -> None:
    for group in groups:
        encoder.embed(group, prompt="")


def _accuracy(report: Report, variants: dict[str, Encoder], peers: dict[str, Remote], exact: Remote) -> None:
    engines: dict[str, Embed] = {name: ours.embed for name, ours in variants.items()}
    for name, peer in peers.items():
        for form in dict(peer.call("settings")):
            engines[f"{name} {form}"] = partial(_peer_vectors, peer, form)
    title = "Cosines to sentence-transformers' float32; drift is the most that a value moves when its text is alone"
    table = report.table("accuracy", title)
    for kind, sample in texts.by_kind().items():
        expected = exact.call("embed", sample)
        for name, embed in engines.items():
            vectors, alone = embed(sample), np.concatenate([embed([text]) for text in sample])
            near, drift = cosines(vectors, expected), float(abs(vectors - alone).max())
            row = {"mean_cosine": float(near.mean()), "least_cosine": float(near.min()), "drift": drift}
            table.rows.append({"texts": kind, "engine": name} | row)


def _peer_vectors(peer: Remote, form: str, sample: list[str]) -> Array:
    return peer.call("embed", sample, form, False, 8)


def _ranking_accuracy(report: Report, variants: dict[str, Encoder], exact: Remote) -> None:
    table, sample = report.table("accuracy", "Scores beside sentence-transformers' float32"), texts.prose(TEXTS)
    for query in texts.QUERIES:
        theirs = exact.call("rank", query, sample)
        for name, encoder in variants.items():
            ours = encoder.rank(query, sample)
            row = {"rank_correlation": rank_correlation(ours, theirs), "largest_error": float(abs(ours - theirs).max())}
            table.rows.append({"query": query, "engine": name} | row)
