"""The manual's nginx recipe, and a bare `proxy_pass`, under a real nginx and a real browser."""

import contextlib
import http.client
import re
import shutil
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.cluster.loopback import PATH, need
from tests.http.stage import FRAME, Stage, ask, multipart, problem
from tests.keys.protocols import OVER_HTTP, WEBSOCKETS, Outcome, filled
from tests.playground import browser
from tests.support import Daemon, free_port, until

# Not localhost, which a browser trusts, and to which it sends headers that other plain HTTP sites do not get.
NAME, STRANGER = "tts.test", "other.test"
[RECIPE] = re.findall(r"```nginx\n(.*?)```", (Path(__file__).parents[2] / "docs/deployment.md").read_text(), re.DOTALL)
BARE = """
server {
    listen 80;
    location /tts/ { proxy_pass http://127.0.0.1:8000/; }
    location /elsewhere { default_type text/html; return 200 "Another site"; }
}
"""
# A bare `proxy_pass` carries no WebSocket. This is the least that does, and it still hides the Host.
UPGRADING = BARE.replace(
    "8000/;",
    "8000/; proxy_http_version 1.1; proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection upgrade;",
)
# It returns how many requests it made. A GET with no-cors has no Origin, but the page cannot read its reply.
ATTEMPTS = """async ([routes, sockets]) => {
  let made = 0;
  for (const [method, url] of routes) {
    for (const mode of method === "POST" ? ["cors", "no-cors"] : ["cors"]) {
      for (const headers of [{}, { "X-Workerpool-Page": "1" }]) {
        const body = method === "POST" ? "A stranger speaks." : undefined;
        await fetch(url, { method, mode, body, headers }).catch(() => {});
        made++;
      }
    }
  }
  for (const url of sockets) {
    const socket = new WebSocket(url.replace("http", "ws"));
    await new Promise((resolve) => (socket.onopen = socket.onclose = resolve));
    made++;
  }
  return made;
}"""


@contextlib.contextmanager
def nginx(site, server, folder):
    """Yields the proxy as a server whose address has the prefix."""
    need(program := shutil.which("nginx", path=PATH), "nginx")
    port = free_port()
    site = site.replace("listen 80;", f"listen 127.0.0.1:{port};").replace(":8000/", f":{server.port}/")
    paths = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    config = f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {paths} {site} }}"
    (folder / "nginx.conf").write_text(config)

    def listens():
        assert process.poll() is None, (folder / "error.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "error.log"]) as process:
        try:
            until(listens)
            yield SimpleNamespace(port=port, url=f"http://127.0.0.1:{port}/tts")
        finally:
            process.kill()


def test_the_recipe_carries_every_protocol_and_the_rules(tmp_path):
    with Stage(prompted=False, allowed_host=(NAME,)) as stage, nginx(RECIPE, stage, tmp_path) as proxy:
        for name, row in OVER_HTTP.items():
            own = {"Host": f"{NAME}:{proxy.port}", "Origin": f"http://{NAME}:{proxy.port}"}
            assert row.speak(proxy, "Hello.", own) == Outcome(200, whole=True), name
            assert row.speak(proxy, "Hello.", own | {"Origin": f"http://{STRANGER}"}) == Outcome(403), name
            assert row.speak(proxy, "Hello.", {"Host": STRANGER}) == Outcome(403), name
        largest_sample = multipart(name=b"noise", consent=b"yes", audio_sample=bytes(25 * 2**20))
        problem(Daemon.call(proxy, "/v1/audio/voices", *largest_sample), 400)  # Ours, and not nginx's 413.


@pytest.mark.parametrize("site", [RECIPE, BARE], ids=["recipe", "bare"])
def test_audio_is_not_held_back_and_a_cut_stream_stays_cut(tmp_path, site):
    with Stage() as stage, nginx(site, stage, tmp_path) as proxy:
        connection = ask(proxy, "/tts/tts", text="Hello.", stream=True, format="pcm")
        stage.begin(stage.job())
        response = connection.getresponse()
        assert response.read(len(FRAME)) == FRAME
        assert Daemon.call(proxy, f"/v1/requests/{response.headers['X-Request-Id']}", method="DELETE").status == 200
        with pytest.raises(http.client.IncompleteRead):
            response.read()


@pytest.mark.parametrize("site", [BARE, UPGRADING], ids=["bare", "upgrading"])
def test_behind_a_bare_proxy_pass_the_playground_speaks_and_no_other_page_does(tmp_path, monkeypatch, site):
    rules = f"--host-resolver-rules=MAP {NAME} 127.0.0.1, MAP {STRANGER} 127.0.0.1"
    monkeypatch.setattr(browser, "FLAGS", (*browser.FLAGS, rules, "--no-proxy-server"))
    with Stage(prompted=False) as stage, nginx(site, stage, tmp_path) as proxy, browser.chromium() as chromium:
        address = f"http://{NAME}:{proxy.port}/tts/"
        with browser.visiting(chromium, address) as page:
            expect(page.locator("#voice-0")).to_have_value("hazel")
            page.fill("#text", "Hello.")
            page.click("#speak")
            with page.expect_download() as download:
                page.click("#download")
            assert download.value.path().read_bytes().endswith(FRAME)
        stranger = chromium.new_page()
        stranger.goto(f"http://{STRANGER}:{proxy.port}/elsewhere")
        paths = stage.call("/openapi.json").json["paths"]
        routes = [(method.upper(), address + filled(path)[1:]) for path in paths for method in paths[path]]
        sockets = [address + filled(row.path)[1:] for row in WEBSOCKETS.values()]
        made = stranger.evaluate(ATTEMPTS, [routes, sockets])
        refused = stage.pool.metrics.registry.get_sample_value("workerpool_requests_total", {"outcome": "forbidden"})
        assert (refused, stage.pool.health().total_processed) == (made, 1)
