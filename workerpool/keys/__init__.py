"""Named API keys. Every protocol submits its work through a key's `Account`, which applies that key's limits."""

from workerpool.keys.account import Account
from workerpool.keys.keyring import Keyring

__all__ = ["Account", "Keyring"]
