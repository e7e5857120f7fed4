"""The random key of a data directory."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure_flow.errors import SetupError
from perdure_worker.encryption import LOCAL_KEY_FILE, Keyring, get_local_key


def test_concurrent_callers_get_one_private_key(tmp_path):
    home = tmp_path / "home"
    with ThreadPoolExecutor(8) as pool:
        [key] = set(pool.map(get_local_key, [home] * 8))
    assert (home / LOCAL_KEY_FILE).stat().st_mode & 0o777 == 0o600
    assert key != get_local_key(tmp_path / "other")
    assert Keyring(get_local_key(home)).decrypt(Keyring(key).encrypt(b"value")) == b"value"


def test_truncated_key_is_reported_and_not_replaced(tmp_path):
    (tmp_path / LOCAL_KEY_FILE).write_text("abc")
    with pytest.raises(SetupError, match="restore the file"):
        get_local_key(tmp_path)
    assert (tmp_path / LOCAL_KEY_FILE).read_text() == "abc"
