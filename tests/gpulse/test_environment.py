import pytest

from gpulse import environment
from gpulse.common.errors import InputError


def test_an_empty_key_file_is_not_taken_for_the_key(monkeypatch, tmp_path):
    monkeypatch.setenv("GPULSE_DATA_DIR", str(tmp_path))
    assert environment.secret_key() == ""
    (tmp_path / "secret-key").write_text("\n")
    with pytest.raises(InputError, match="secret-key is empty"):
        environment.secret_key()
