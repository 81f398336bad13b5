"""The configuration that puts several fronts behind one port."""

from workerpool.cli.plan.topology import Proxy, Topology, endpoint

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

frontend callers
    bind {bind}
    default_backend fronts

backend fronts
    balance leastconn
    option httpchk GET /ready
    timeout check 5s
    # A draining front answers 503 before the checks take it out, so send those requests to another.
    option http-buffer-request
    retry-on conn-failure empty-response 503
    retries 3
    option redispatch 1
    # A check has only `inter` to connect, so one pause or lost packet can fail it. A second follows at once.
    default-server check inter 500ms fastinter 100ms fall 2 rise 2
"""


def render_haproxy(topology: Topology, proxy: Proxy) -> str:
    servers = (
        f"    server {name} {endpoint(topology.listens_on(front), front.port)}\n"
        for name, front in topology.fronts.items()
    )
    return TEMPLATE.format(bind=endpoint(topology.binds(proxy), proxy.port)) + "".join(servers)
