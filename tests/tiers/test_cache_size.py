import pytest

from tests.platforms import on_linux

lib = pytest.importorskip("intattn.tiers.binding").lib

# Each cache's level and size as Linux lists them, and the KiB that the schedule then assumes.
LISTS = {
    "split first level": ([(1, "48K"), (1, "32K"), (2, "1280K"), (3, "55296K")], 1280),
    "one first level": ([(1, "64K"), (2, "2048K")], 2048),
    "no second level": ([(1, "32K"), (1, "32K")], 512),
    "no size": ([(1, "32K"), (2, "")], 512),
    "no list": ([], 512),
    "an absurd size": ([(2, f"{2**62}K")], 2**20),
}


@pytest.mark.parametrize(("caches", "kibibytes"), LISTS.values(), ids=LISTS)
@on_linux
def test_the_second_cache_s_size_is_read_or_assumed(caches, kibibytes, tmp_path):
    for index, (level, size) in enumerate(caches):
        folder = tmp_path / f"sys/devices/system/cpu/cpu0/cache/index{index}"
        folder.mkdir(parents=True)
        (folder / "level").write_text(f"{level}\n")
        (folder / "size").write_text(f"{size}\n")
    assert lib.intattn_second_cache_bytes(bytes(tmp_path)) == 1024 * kibibytes
