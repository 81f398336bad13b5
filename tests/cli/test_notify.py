"""Messages to a systemd that has fallen behind."""

import socket
import threading
from pathlib import Path

import pytest

from workerpool.cli import notify


@pytest.fixture
def systemd(tmp_path, monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(address := str(tmp_path / "notify"))
        listener.settimeout(120)
        monkeypatch.setenv("NOTIFY_SOCKET", address)
        yield listener


@pytest.fixture
def notifier(systemd, monkeypatch):
    """It has overfilled the queue with pings, which would hang here if they waited."""
    monkeypatch.setattr(notify, "PATIENCE_SECONDS", 1000)
    notifier = notify.Notifier()
    for _ in range(int(Path("/proc/sys/net/unix/max_dgram_qlen").read_text()) + 2):
        notifier.send(WATCHDOG=1)
    return notifier


@pytest.mark.parametrize("state", ["READY", "STOPPING"])
def test_a_change_of_state_waits_for_room(systemd, notifier, state):
    sender = threading.Thread(target=notifier.send, kwargs={state: 1}, daemon=True)
    sender.start()
    sender.join(0.2)
    assert sender.is_alive()
    while (told := systemd.recv(4096).decode()) == "WATCHDOG=1":
        pass
    assert told == f"{state}=1"


def test_it_gives_up_with_a_warning(notifier, monkeypatch, caplog):
    monkeypatch.setattr(notify, "PATIENCE_SECONDS", 0.01)
    notifier.send(READY=1)
    assert "systemd did not get 'READY=1' (timed out)" in caplog.text
