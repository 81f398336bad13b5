"""The load mode. Importing it is cheap: `run` brings in the client and the report."""

from workerpool.loadtest.settings import LoadSettings
from workerpool.settings import Settings

__all__ = ["LoadSettings", "run"]


async def run(load: LoadSettings, url: str, api_key: str | None, settings: Settings | None) -> int:
    """Test the server at `url`, and return the exit status. `settings` are the server's, if they are known.

    A mistake in the address, the key or the request raises SetupError.
    """
    from workerpool.loadtest.runner import run_load

    return await run_load(load, url, api_key, settings)
