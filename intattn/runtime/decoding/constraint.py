"""Which tokens may come next under a schema, a regular expression or a grammar. llguidance works that out."""

import os
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cached_property, lru_cache, partial
from typing import Any, TypeVar
from weakref import WeakSet

from ..engine.locks import fork_safe_lock
from ..engine.memory import can_allocate
from ..text.schemas.rules import TooLargeError, has_fatal_number, schema_rule
from ..text.tokenizer import Tokenizer
from ..text.vocabulary import Vocabulary
from .settings import Settings

T = TypeVar("T")

MAX_RULES = 2048  # a chain of them costs the library the square of its length

_DEFINITION = re.compile(r"^[ \t]*[\w!?][^:\n]{0,200}:", re.MULTILINE)
_RAN_OUT = re.compile(r"too many|too big|too large|fuel|max is|lexer error|panic", re.IGNORECASE)
_KEPT_GRAMMARS = 16
_COMPILED_AHEAD = 64  # replies under one constraint; each holds a matcher of its own, of 40 KB or far more
_CHARACTERS_A_MEBIBYTE = 512  # of stack, which is address space until it is used
_MAX_STACK_MEBIBYTES = 255 if sys.platform == "win32" else sys.maxsize  # Python refuses more there
_COMPILING_MEBIBYTES = 128
_LONG_GRAMMAR = 1 << 15  # characters. Longer ones compile one at a time, so that they leave the engine its cores
_STACK_SIZE_LOCK = fork_safe_lock()  # the size of new threads' stacks is one setting for the process


class ConstraintError(ValueError):
    """A constraint cannot be enforced, or no longer can."""


class ExhaustedError(ConstraintError):
    """llguidance ran out of something. That says nothing of which texts the constraint allows."""


def library_version() -> str:
    import llguidance

    return f"llguidance {llguidance.__version__}"


class Constraint:
    """One reply's way through a grammar. It allows the stop tokens where the text is complete, and nowhere else.

    llguidance's limits count all that a matcher's lexer has ever done, and its copies share that lexer. So each reply
    compiles its own, and makes the same calls on it with drafts or without.
    """

    def __init__(self, compile: Callable[[], Any], name: str, vocab: int, stop_tokens: tuple[int, ...]) -> None:
        self._compile, self._name, self._vocab, self._stop_tokens = compile, name, vocab, stop_tokens
        self._matcher: Any = None
        self._peers: WeakSet[Constraint] = WeakSet()

    def join(self, peers: "WeakSet[Constraint]") -> None:
        """Compiles now, so that a fault is raised to the caller and the time is not the batch's. But if enough peers
        have shown that it compiles, it waits for its first token, so that a long queue takes little memory.
        """
        if len(peers) < _COMPILED_AHEAD:
            self._matcher, self._peers = self._compile(), peers
            peers.add(self)

    def release(self) -> None:
        """Once the reply has ended, or to start again."""
        self._matcher = None
        self._peers.discard(self)

    def next_choices(self) -> tuple[bytes, list[int]]:
        """The mask of the next token, and the tokens that are certain to come next."""
        matcher = self._matcher = self._matcher or self._compile()
        forced = matcher.compute_ff_tokens()
        bits = bytearray(matcher.compute_bitmask())
        self._check(matcher)
        bits[self._vocab >> 3] &= (1 << (self._vocab & 7)) - 1  # the library's own end, one past the vocabulary
        del bits[-(-self._vocab // 8) :]
        is_complete = matcher.is_accepting()
        for token in self._stop_tokens:
            bits[token >> 3] = bits[token >> 3] & ~(1 << (token & 7)) | is_complete << (token & 7)
        if bits.count(0) == len(bits):
            raise ConstraintError(f"{self._name} cannot be enforced: it needs a token that the model lacks or stops on")
        return bytes(bits), [] if max(forced, default=0) >= self._vocab else forced

    def consume(self, token: int) -> None:
        if token not in self._stop_tokens and (matcher := self._matcher):
            matcher.consume_token(token)
            self._check(matcher)

    def _check(self, matcher: Any) -> None:
        if matcher.is_error():
            raise _refusal(self._name, matcher.get_error())


class _LibraryView:
    """A vocabulary as llguidance asks for it. Its end of text is no token of ours, so stop tokens can be any."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.tokens, self.eos_token_id = [*vocabulary.table, b""], vocabulary.size
        self.special_token_ids = [*sorted(vocabulary.special), vocabulary.size]

    def __call__(self, data: bytes) -> list[int]:
        try:
            return self._vocabulary.spell(data.decode())
        except ValueError:  # the library would panic; with no tokens it forces none, and then finds the dead end
            return []


class Compiler:
    """Makes one model's constraints. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, stop_tokens: tuple[int, ...]) -> None:
        self._tokenizer, self._vocab, self._stop_tokens = tokenizer, vocab, stop_tokens
        self._compiled: Callable[[str, str], WeakSet[Constraint]] = lru_cache(_KEPT_GRAMMARS)(lambda *_: WeakSet())
        self._long_locks: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        tokenizer = self._tokenizer
        return Vocabulary(tokenizer.backend, self._vocab, {*self._stop_tokens, *tokenizer.control_tokens})

    def constraint(self, settings: Settings, label: str | None = None, *, is_proven: bool = False) -> Constraint:
        """`label` is what messages call it, if not by its setting's name. One that `is_proven` has compiled before."""
        assert settings.constraint is not None
        kind, text = settings.constraint
        if not settings.stop_tokens or not self.vocabulary.special.issuperset(settings.stop_tokens):
            raise ValueError(f"{label or kind} needs stop_tokens to end on, and they must be special tokens")
        compile = partial(self._on_a_deep_stack, _compile, kind, text, label or kind)
        constraint = Constraint(compile, label or kind, self._vocab, settings.stop_tokens)
        if not is_proven:
            constraint.join(self._compiled(kind, text))
        return constraint

    def check(self, kind: str, text: str, name: str) -> str:
        """Gives the text back, or raises what compiling it would. This is quicker."""
        self._on_a_deep_stack(_check, kind, text, name)
        return text

    def _on_a_deep_stack(self, work: Callable[[Any, str, str, str], T], kind: str, text: str, name: str) -> T:
        """The library recurses along chains of references, and a few thousand would crash it on an ordinary stack."""
        mebibytes = min(8 + len(text) // _CHARACTERS_A_MEBIBYTE, _MAX_STACK_MEBIBYTES)
        tokenizer = self._library_tokenizer

        # A forked child has a lock of its own.
        turn = self._long_locks[os.getpid()] if len(text) > _LONG_GRAMMAR else nullcontext()
        with turn, ThreadPoolExecutor(1) as pool:
            if not can_allocate(mebibytes + _COMPILING_MEBIBYTES << 20):  # the library would end the process
                raise MemoryError(f"there is no room to compile {name}")
            with _STACK_SIZE_LOCK:
                usual = threading.stack_size(mebibytes << 20)
                try:
                    done = pool.submit(work, tokenizer, kind, text, name)
                except RuntimeError as error:
                    raise MemoryError(f"no thread could start to compile {name}: {error}") from None
                finally:
                    threading.stack_size(usual)
            return done.result()

    @cached_property
    def _library_tokenizer(self) -> Any:
        import llguidance

        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_LibraryView(self.vocabulary)))


def _grammar(kind: str, text: str, name: str) -> str:
    import llguidance

    if kind == "grammar" and (rules := len(_DEFINITION.findall(text))) > MAX_RULES:
        raise TooLargeError(f"{name} has {rules} rules, past the limit of {MAX_RULES}")
    if kind != "regex" and has_fatal_number(f"%json {text}" if kind == "schema" else text):
        raise ConstraintError(f"{name} cannot be enforced: const or enum holds a number that llguidance cannot take")
    try:
        if kind == "schema":
            return llguidance.grammar_from("lark", f"start: {schema_rule(text)}")
        return llguidance.grammar_from("regex" if kind == "regex" else "grammar", text)
    except ValueError as error:
        raise (ConstraintError(str(error)) if kind == "schema" else _refusal(name, str(error))) from None


def _check(tokenizer: Any, kind: str, text: str, name: str) -> None:
    import llguidance

    _, faults = llguidance.LLMatcher.validate_grammar_with_warnings(_grammar(kind, text, name), tokenizer)
    if faults:
        raise _refusal(name, "; ".join(faults))


def _compile(tokenizer: Any, kind: str, text: str, name: str) -> Any:
    import llguidance

    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = llguidance.LLMatcher(tokenizer, _grammar(kind, text, name), log_level=0, limits=limits)
    if not matcher.is_error():
        matcher.compute_bitmask()  # which finds a grammar that allows no text at all
    if fault := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
        raise _refusal(name, fault)
    return matcher


def _refusal(name: str, fault: str) -> ConstraintError:
    """The library quotes the grammar after its cause, and names a dead end by an enum."""
    lines = [line.strip() for line in fault.replace("<non-verbose/>", "").partition("<backtrace>")[0].splitlines()]
    said = " ".join(line for line in lines if not (line.strip("^ ") == "" or line.split(" |")[0].isdigit()))
    cause = said.rpartition("failed to compile JSON schema: ")[2].partition(" Enable '")[0]
    if cause.startswith("NoExtension"):
        cause = "no text can satisfy it from here"
    elif cause.startswith("panic"):
        cause = f"it is too much for llguidance ({cause})"
    shown = cause if len(cause) < 300 else f"{cause[:100]} ... {cause[-150:]}"
    return (ExhaustedError if _RAN_OUT.search(cause) else ConstraintError)(f"{name} cannot be enforced: {shown}")
