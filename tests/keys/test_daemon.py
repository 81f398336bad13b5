"""The flags, the signal and the version, in a real process."""

import signal
import subprocess
import sys

import pytest

import workerpool
from tests.http.stage import problem
from tests.keys.team import bearer, keys_file
from tests.support import READBACK, Daemon, heard, until
from workerpool.cli import main
from workerpool.pool.process import worker_environment


def test_sighup_reads_the_keys_again_and_a_bad_file_changes_nothing(tmp_path):
    (file := tmp_path / "keys.toml").write_text(keys_file({"ann": {}}))
    with Daemon("--api_keys", file, "--api_key", "secret-of-plain", compiled=False) as daemon:

        def statuses():
            return [daemon.call("/v1/requests", headers=bearer(name)).status for name in ("ann", "bob", "plain")]

        def reload(line):
            daemon.process.send_signal(signal.SIGHUP)
            until(lambda: line in daemon.log)

        assert statuses() == [200, 401, 200]
        for text, cause in ("[bob]\nkey = secret-of-bob\n", "line 2"), ("", "it has no keys"):
            file.write_text(text)
            reload(f"The keys are unchanged. --api_keys {file}: {cause}")
            assert statuses() == [200, 401, 200]
        file.unlink()
        reload("cannot read the file")
        problem(daemon.tts("Hi."), 401)
        file.write_text(keys_file({"bob": {}}))
        reload("revoked: ann")
        assert statuses() == [401, 200, 200]
        assert [text for _, text in heard(daemon.call("/tts", {"text": "Hi."}, bearer("bob")).body)] == ["Hi."]
        assert "key=bob" in daemon.log
        assert "secret" not in daemon.log


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--api_keys", "missing.toml"], "cannot read the file"),
        (["--api_keys", ""], "--api_keys"),
        (["--api_keys", "keys.toml", "--api_key", "secret-of-ann"], "repeats the key"),
        (["--host", "0.0.0.0", "--api_keys", "keys.toml", "--wyoming_port", "0"], "--allow_anonymous"),
        (["--port", "1234", "--wyoming_port", "1234"], "both 1234"),
    ],
)
def test_a_mistake_stops_the_start_with_one_line(tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "keys.toml").write_text(keys_file({"ann": {}}))
    command = [sys.executable, "-m", "workerpool", "--model", READBACK, *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=worker_environment())
    [line] = done.stderr.splitlines()
    assert (done.returncode, cause in line, "secret" in line) == (2, True, False)


def test_one_version_everywhere(daemon, capsys):
    version = workerpool.__version__
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"workerpool {version}\n"
    assert daemon.health()["version"] == daemon.call("/openapi.json").json["info"]["version"] == version
    assert f'workerpool_build_info{{version="{version}"}} 1.0' in daemon.call("/metrics").body.decode()
    assert f"workerpool {version}" in daemon.log.splitlines()[0]
