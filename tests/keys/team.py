"""A server with a file of keys, and callers who have them."""

import asyncio
import json
from unittest import mock

from tests.http.stage import Stage
from workerpool.http import app
from workerpool.http.front import FRONT


def bearer(name):
    return {"Authorization": f"Bearer secret-of-{name}"}


def keys_file(terms) -> str:
    """A table for each name, whose key is the one that `bearer` sends."""
    tables = {name: ({} if name == "wyoming" else {"key": f"secret-of-{name}"}) | more for name, more in terms.items()}
    return "".join(
        f"[{name}]\n" + "".join(f"{field} = {json.dumps(value)}\n" for field, value in table.items())
        for name, table in tables.items()
    )


class Team(Stage):
    def __init__(self, folder, terms, **flags):
        self._file, self.wyoming_port = folder / "keys.toml", flags.get("wyoming_port")
        self._file.write_text(keys_file(terms))
        super().__init__(api_keys=str(self._file), **flags)

    def __enter__(self):
        def remembered(front, build=app._application):
            self.app, self.keys = build(front), front.keys
            return self.app

        with mock.patch.object(app, "_application", remembered):
            return super().__enter__()

    def reload(self, terms):
        """As SIGHUP would."""
        front = self.app[FRONT]
        self._file.write_text(keys_file(terms))

        async def reload():
            front.keys.reload()

        asyncio.run_coroutine_threadsafe(reload(), front.draining.get_loop()).result(60)
