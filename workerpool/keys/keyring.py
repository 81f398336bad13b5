"""The server's keys, and the account of each."""

import hashlib
import logging
from collections.abc import Sequence

from workerpool.errors import SetupError
from workerpool.keys.account import Account
from workerpool.keys.file import WYOMING, Entry, Terms, read_keys
from workerpool.pool import Pool

log = logging.getLogger("workerpool")

UNLIMITED = Terms(change_voices=True)


class Keyring:
    """`plain` holds the keys of `--api_key`, and `path` is `--api_keys`. A bad file raises SetupError."""

    def __init__(self, pool: Pool, plain: Sequence[str] = (), path: str | None = None) -> None:
        self._pool, self._path = pool, path
        self._plain = [
            Entry("default" if number == 1 else f"default-{number}", key, UNLIMITED)
            for number, key in enumerate(dict.fromkeys(plain), 1)
        ]
        self._accounts: dict[bytes, Account] = {}
        self.required = bool(plain or path)
        self.anonymous = Account(pool, "", UNLIMITED)
        if self.required:
            self.anonymous.revoke()
        self.wyoming = Account(pool, WYOMING, Terms())
        self._load()

    def find(self, key: str) -> Account | None:
        return self._accounts.get(_digest(key))

    def reload(self) -> None:
        """Read the file again. If it is bad, log why and change nothing."""
        if not self._path:
            return
        try:
            revoked = self._load()
        except SetupError as error:
            log.error("The keys are unchanged. %s", error.message)
        else:
            log.info("Read the keys again: %d in use; revoked: %s", len(self._accounts), ", ".join(revoked) or "none")

    def _load(self) -> list[str]:
        """Returns the names of the keys that it revoked."""
        entries = read_keys(self._path) if self._path else []
        for plain in self._plain:
            if any(entry.name == plain.name or entry.key == plain.key for entry in entries):
                raise SetupError(f"--api_keys repeats the key or the name of --api_key ({plain.name}); change one")
        old, self._accounts = self._accounts, {}
        for entry in *self._plain, *entries:
            if entry.key:
                digest = _digest(entry.key)
                kept = digest in old and old[digest].name == entry.name
                self._accounts[digest] = old.pop(digest) if kept else Account(self._pool, entry.name, entry.terms)
                self._accounts[digest].amend(entry.terms)
        self.wyoming.amend(next((entry.terms for entry in entries if entry.name == WYOMING), Terms()))
        for account in old.values():
            account.revoke()
        return [account.name for account in old.values()]


def _digest(key: str) -> bytes:
    """Keys are looked up by digest, so that the time taken tells nothing about them."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()
