import platform

import numpy as np
import pytest

from intattn import attention, available_tiers, explain, tiers
from intattn.tiers import PRIORITY, TIERS, selection

from ..attend.formula import operands

binding = pytest.importorskip("intattn.tiers.binding")
native = pytest.importorskip("intattn.tiers.native")
on_x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs the x86 tiers in the build")

# CPUID of a CPU that has everything: leaf 1 ECX, leaf 7 EBX, ECX and EDX, and leaf 7.1 EAX.
FULL = {"leaf1": 3 << 27, "leaf7_ebx": 1 << 5 | 3 << 16 | 1 << 28 | 3 << 30, "leaf7_ecx": 1 << 11}
FULL |= {"leaf7_edx": 3 << 24, "leaf7_1": 1 << 4}


@pytest.fixture
def machine(monkeypatch):
    """Makes selection see another CPU. Nothing may run on the tiers that it then offers."""

    def pretend(xcr0, **cpuid):
        features = native.feature_names(binding.lib.intattn_x86_features(*(FULL | cpuid).values(), xcr0))
        monkeypatch.setattr(selection, "cpu_features", lambda: features)

    monkeypatch.delenv("INTATTN_TIER", raising=False)
    selection._runnable.cache_clear()
    yield pretend
    selection._runnable.cache_clear()


@on_x86
@pytest.mark.parametrize(
    ("xcr0", "cpuid", "best"),
    [
        (0x600E7, {}, "amx"),
        (0x600E7, {"leaf7_edx": 1 << 24}, "avx512vnni"),
        (0x600E7, {"leaf7_ecx": 0}, "avxvnni"),
        (0x200E7, {}, "avx512vnni"),
        (0xE7, {}, "avx512vnni"),
        (0xE7, {"leaf7_ecx": 0, "leaf7_1": 0}, "avx512"),
        (0xE7, {"leaf7_ebx": 1 << 5 | 1 << 16, "leaf7_1": 0}, "avx2"),
        (0x7, {}, "avxvnni"),
        (0x7, {"leaf7_1": 0}, "avx2"),
        (0x67, {"leaf7_1": 0}, "avx2"),
        (0x3, {}, "sse2"),
        (0xE7, {"leaf1": 1 << 28}, "sse2"),
    ],
)
def test_cpuid_and_xcr0_must_agree(xcr0, cpuid, best, machine):
    machine(xcr0, **cpuid)
    assert available_tiers()[0] == explain().tier == tiers.select(None).name == best


@on_x86
def test_forcing_a_tier_that_the_system_disables_is_an_error(machine, monkeypatch):
    machine(0x7, leaf7_1=0)
    with pytest.raises(ValueError, match=r"'avx512' cannot run here: .* lacks avx512"):
        attention(*operands(), tier="avx512")
    explanation = explain(tier="avx512vnni")
    assert explanation.tier is None and len(explanation.refused_tiers["avx512vnni"]) == 2
    monkeypatch.setenv("INTATTN_TIER", "avx512")
    with pytest.raises(ValueError, match="INTATTN_TIER"):
        attention(*operands())


def test_a_library_with_no_tier_for_this_cpu_warns(machine, monkeypatch):
    monkeypatch.setattr(native, "is_built", lambda name: False)
    with pytest.warns(RuntimeWarning, match="numba tier: .* no tier that this CPU runs"):
        assert tiers.select(None).name == "numba"


@pytest.mark.parametrize("name", [name for name in PRIORITY if TIERS[name].compiled])
def test_declared_features_match_the_library(name):
    status = binding.lib.intattn_tier_open(name.encode(), binding.ffi.new("intattn_tier **"))
    assert (status == binding.lib.INTATTN_OK) == (name in available_tiers())


def test_the_library_and_the_registry_prefer_the_same_tier():
    handle = binding.ffi.new("intattn_tier **")
    binding.check(binding.lib.intattn_tier_open(binding.ffi.NULL, handle))
    assert binding.ffi.string(binding.lib.intattn_tier_name(handle[0])).decode() == available_tiers()[0]


def test_every_tier_is_available_or_has_a_reason():
    x86 = "sse2", "avx2", "avxvnni", "avx512", "avx512vnni", "amx"
    assert set(PRIORITY) == {*x86, "neon", "wasm", "scalar", "numba"}
    refused = explain().refused_tiers
    assert [name for name in PRIORITY if not refused.get(name)] == available_tiers()
    assert available_tiers()[-2:] == ["scalar", "numba"]


def test_explain_gives_every_reason():
    explanation = explain(head_dim=600, dtype=np.float16, kinds=["softcap", "scores"], tier=available_tiers()[0])
    reasons = ["does not take scores", "head_dim 600 is past 576, its limit at int8"]
    assert explanation.refused_paths == {"softmax": reasons}
    assert explanation.fast_paths == ["score", "prob_v", "requant"]
    assert all(reason in str(explanation) for reason in reasons)


@pytest.mark.parametrize("precision", ["auto", "careful"])
def test_a_choice_of_rows_is_explained_by_its_int8_ones(precision):
    assert explain(precision=precision) == explain(precision="int8") != explain(precision="wide")


def test_the_environment_sets_defaults(monkeypatch):
    monkeypatch.setenv("INTATTN_TIER", "scalar")
    monkeypatch.setenv("INTATTN_THREADS", "3")
    assert (explain().tier, explain(tier="numba").tier) == ("scalar", "numba")
    assert (tiers.thread_count(None), tiers.thread_count(5)) == (3, 5)
    monkeypatch.setenv("INTATTN_THREADS", "many")
    with pytest.raises(ValueError, match="INTATTN_THREADS"):
        attention(*operands())


@pytest.mark.parametrize(
    "bad",
    [{"head_dim": 0}, {"dtype": "int8"}, {"precision": "fp8"}, {"page_size": 20}, {"kinds": ["x"]}, {"tier": "x"}],
)
def test_explain_refuses_by_name(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        explain(**bad)
