from workerpool.engine.runtime import host


def test_the_tightest_limits_of_the_groups_above_a_worker_hold(tmp_path, monkeypatch):
    files = {
        "own": "0::/system.slice/workerpool.service\n",
        "system.slice/memory.max": "1000000\n",
        "system.slice/cpu.max": "max 100000\n",
        "system.slice/workerpool.service/memory.max": "max\n",
        "system.slice/workerpool.service/cpu.max": "50000 100000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "OWN_GROUP", tmp_path / "own")
    monkeypatch.setattr(host, "GROUPS", tmp_path)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert (host.usable_memory(), host.threads(sharers=1)) == (1_000_000, 1)
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert host.threads(sharers=2) == 5
