"""A cluster that names loopback does not listen on other interfaces unasked. No server is started here."""

import json
import runpy
import socket
import subprocess
import sys

import pytest
import tensorflow as tf

import ipu_optim
from ipu_optim import ConfigError, _compat
from tests.shared import ROOT

CONSENT = "IPU_OPTIM_LISTEN_ON_ALL_INTERFACES"
LOOPBACK = ["127.0.0.1", "127.8.0.1", "127.1", "localhost", "LocalHost.localdomain", "[::1]", "[::ffff:127.0.0.1]"]
OTHERS = ["host0.invalid", "192.0.2.1", "[2001:db8::1]", "0.0.0.0"]


class WouldListen(Exception):
    pass


@pytest.fixture(autouse=True)
def on_a_network(monkeypatch):
    def start(*_, **__):
        raise WouldListen

    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    monkeypatch.setattr(_compat, "start_collectives", start)
    monkeypatch.setattr(tf.distribute, "Server", start)
    monkeypatch.setattr(socket, "create_server", start)


def name_host(monkeypatch, host):
    cluster = {"worker": [f"{host}:2222", f"{host}:2223"]}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": "worker", "index": 0}}))


@pytest.fixture
def example(monkeypatch):
    pytest.importorskip("sklearn")
    main = runpy.run_path(str(ROOT / "examples" / "parameter_server.py"))["main"]
    monkeypatch.setattr(subprocess, "Popen", None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["parameter_server.py", *arguments])
        main()

    return run


@pytest.mark.parametrize("host", LOOPBACK)
def test_connect_refuses_loopback_unless_the_user_agrees(host, monkeypatch):
    name_host(monkeypatch, host)
    with pytest.raises(ConfigError, match=f"port 2222 on every interface.*--workers.*{CONSENT}=1"):
        ipu_optim.connect()
    monkeypatch.setenv(CONSENT, "1")
    with pytest.raises(WouldListen):
        ipu_optim.connect()


@pytest.mark.parametrize("host", [None, *LOOPBACK])
def test_the_example_refuses_loopback_unless_the_user_agrees(host, example, monkeypatch, capsys):
    if host:
        name_host(monkeypatch, host)
    with pytest.raises(SystemExit):
        example()
    assert "would open ports on every interface" in capsys.readouterr().err
    with pytest.raises(WouldListen):
        example("--listen-on-all-interfaces")


@pytest.mark.parametrize("host", OTHERS)
def test_a_cluster_of_other_addresses_may_listen(host, example, monkeypatch):
    name_host(monkeypatch, host)
    for start in ipu_optim.connect, example:
        with pytest.raises(WouldListen):
            start()


def test_loopback_may_listen_where_it_is_the_only_interface(example, monkeypatch):
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo")])
    name_host(monkeypatch, "127.0.0.1")
    for start in ipu_optim.connect, example:
        with pytest.raises(WouldListen):
            start()
