import pytest

from intattn import files
from intattn.files import read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", ["", "naïve 🦙\r\n"])
def test_a_byte_order_mark_picks_the_encoding(tmp_path, encoding, text):
    (tmp_path / "a").write_bytes(f"\ufeff{text}".encode(encoding))
    assert read_text(tmp_path / "a") == text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"caf\xe9 ", "not UTF-8 .* byte 3"),
        (b"h\0i\0", "byte order mark"),
        (b"\xff\xfeh", "UTF-16"),
        (b"a" * 99, "limit"),
    ],
)
def test_unreadable_text_names_the_cause(tmp_path, monkeypatch, data, cause):
    monkeypatch.setattr(files, "MAX_BYTES", 64)
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(ValueError, match=cause):
        read_text(tmp_path / "a")


@pytest.mark.parametrize("name", ["absent", "."])
def test_what_is_not_a_file_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match="cannot read"):
        read_text(tmp_path / name)
