"""The configuration that puts several fronts behind one port."""

import json

from workerpool.cli.plan.topology import Proxy, Topology, endpoint
from workerpool.errors import InvalidRequest, TTSError, Unavailable
from workerpool.http.errors import NotFound

# What HAProxy answers by itself, which would otherwise be HTML. It still is for headers that it cannot read.
OWN_ERRORS = {
    400: InvalidRequest("The request is not valid HTTP, or its body was cut short. Send it again."),
    408: InvalidRequest("The request took too long to arrive. Send it again."),
    500: TTSError("The proxy met a fault of its own. Its log has the details."),
    502: Unavailable("The server ended without an answer. Send the request again."),
    503: Unavailable("No server is ready. Try again shortly."),
    504: Unavailable("The server did not answer in time. Send a shorter text, or stream it."),
}

TEMPLATE = """\
global
    fd-hard-limit 100000
    # Only a request that fits in a buffer can be sent again.
    tune.bufsize 65536
    log stdout format short daemon

defaults
    mode http
    log global
    # The path without its query, which can hold the caller's text.
    log-format "%ci %s %HM %HPO %ST %B %Ta %ts"
    timeout connect 2s
    timeout http-request 5m
    timeout http-keep-alive 1m
    # A listener who plays a stream at its own pace reads in bursts.
    timeout client 5m
    # A whole reply sends nothing until all of it is made. The fronts end stalled requests and idle WebSockets.
    timeout server 12h
    timeout tunnel 12h
    timeout client-fin 30s
    # A caller who hangs up frees the worker at once. Set on the backend alone, it misses some.
    option abortonclose
    # Otherwise a stream's audio waits up to 200 ms for a full packet.
    option http-no-delay
{errors}

frontend callers
    bind {bind}
    # Each front counts for itself, so a scrape must name one.
{metrics}
    default_backend fronts

backend fronts
    balance leastconn
    option httpchk GET /ready
    timeout check 5s
    # A draining front refuses requests before the checks take it out, so send those to another. It marks them with
    # the status that we ask for. Any other 503, such as a timeout in its queue, goes to the caller.
    option http-buffer-request
    http-request set-header X-Resend-Status 425
    retry-on conn-failure empty-response 425
    http-response set-status 503 if {{ status 425 }}
    retries 3
    option redispatch 1
    # A check has only `inter` to connect, so one pause or lost packet can fail it. A second follows at once.
    default-server check inter 500ms fastinter 100ms fall 2 rise 2
"""


def render_haproxy(topology: Topology, proxy: Proxy) -> str:
    servers = {
        name: f"    server {name} {endpoint(topology.listens_on(front), front.port)}\n"
        for name, front in topology.fronts.items()
    }
    metrics = [f"    use_backend metrics-{name} if {{ path /metrics/{name} }}" for name in servers]
    if len(servers) > 1:
        mixed = NotFound(f"Each front has its own metrics. Scrape /metrics/{' and /metrics/'.join(servers)}.")
        metrics.insert(0, f"    http-request return {_reply(404, mixed)} if {{ path,url_dec /metrics }}")
    head = TEMPLATE.format(
        bind=endpoint(topology.binds(proxy), proxy.port),
        errors="\n".join(f"    http-error {_reply(status, error)}" for status, error in OWN_ERRORS.items()),
        metrics="\n".join(metrics),
    )
    # These have no check, so a front that loads or drains can still be scraped.
    scraped = (
        f"\nbackend metrics-{name}\n    http-request set-path /metrics\n{line}" for name, line in servers.items()
    )
    return "".join([head, *servers.values(), *scraped])


def _reply(status: int, error: TTSError) -> str:
    body = json.dumps({"error": {"message": error.message, "type": error.type, "param": None, "code": error.code}})
    retry = " hdr Retry-After 5" if status == 503 else ""
    return f"status {status} content-type application/json string '{body}'{retry}"
