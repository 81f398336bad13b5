"""A server with a file of keys, and callers who have them."""

import contextlib
import json

from tests.http.stage import Stage


def bearer(name):
    return {"Authorization": f"Bearer secret-of-{name}"}


def keys_file(**terms) -> str:
    """A table for each name, whose key is the one that `bearer` sends."""
    tables = {name: ({} if name == "wyoming" else {"key": f"secret-of-{name}"}) | more for name, more in terms.items()}
    return "".join(
        f"[{name}]\n" + "".join(f"{field} = {json.dumps(value)}\n" for field, value in table.items())
        for name, table in tables.items()
    )


@contextlib.contextmanager
def team(folder, terms, **flags):
    (file := folder / "keys.toml").write_text(keys_file(**terms))
    with Stage(api_keys=str(file), **flags) as stage:
        yield stage
