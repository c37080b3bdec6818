"""Options that a server refuses before it listens."""

import socket

import pytest
from programs import TOKEN, run

import knnsql
from knnsql.service.config import ServerConfig


@pytest.mark.slow
def test_a_port_in_use(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = run("serve", "--db", tmp_path / "new.duckdb", "--write", "--port", port, status=1)
    assert f"port {port}" in done.stderr and "in use" in done.stderr
    assert not (tmp_path / "new.duckdb").exists()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"host": "0.0.0.0"}, "--tls-cert and --tls-key"),
        ({"tls_cert": "cert.pem"}, "both"),
        ({"allow_dirs": ["no such folder"]}, "not a folder"),
        ({"allow_dirs": ["."], "tls_cert": "cert.pem", "tls_key": "key.pem"}, "read the key"),
        ({"spill_dir": "no such folder"}, "--spill-dir .* not a folder"),
        ({"allow_dirs": ["."], "write": True, "metrics": "metrics.py"}, "inside --allow-dir"),
        ({"token": "two words"}, "KNNSQL_TOKEN"),
    ],
)
def test_unsafe_settings_are_refused_before_anything_listens(settings, words):
    with pytest.raises(knnsql.Error, match=words):
        ServerConfig(**{"token": TOKEN} | settings)
