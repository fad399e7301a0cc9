import pytest

from gpulse.common.text import decode_chunks, decode_text, open_text

TEXT = "team: café \u2014 \u201cchat\u201d\n"
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_file_reads_the_same_whole_in_chunks_and_from_disk(encoding, tmp_path):
    data = TEXT.encode(encoding)
    (path := tmp_path / "file").write_bytes(data)
    with open_text(path.open("rb")) as file:
        assert file.read() == TEXT
    assert decode_text(data) == TEXT
    assert "".join(decode_chunks(bytes([byte]) for byte in data)) == TEXT


def test_a_stray_byte_spoils_no_other_character():
    assert decode_text("█ é".encode() + b"\x81" + "你好".encode()) == "█ é\ufffd你好"


@pytest.mark.parametrize("chunk_bytes", [1000, 2**20])
def test_a_long_file_may_mix_utf_8_and_windows_1252(chunk_bytes):
    data = ("é ".encode("cp1252") + "你好".encode()) * 20_001 + b"\xe9"
    chunks = (data[start : start + chunk_bytes] for start in range(0, len(data), chunk_bytes))
    assert decode_text(data) == "".join(decode_chunks(chunks)) == "é 你好" * 20_001 + "é"


@pytest.mark.parametrize("data", [b"", b"a", b"abc"])
def test_a_file_may_be_shorter_than_a_byte_order_mark(data):
    assert decode_text(data) == "".join(decode_chunks([data])) == data.decode()
