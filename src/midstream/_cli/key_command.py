"""The config's `api_key_command`: a command that prints a key."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE

from midstream import UsageError

# A token can expire, and a password manager is too slow to ask at each step.
_KEPT_SECONDS = 60
_PATIENCE_SECONDS = 120


class KeyCommand:
    def __init__(self, argv: Sequence[str], config: Path) -> None:
        self._argv, self._config = argv, config
        self._key, self._expires = "", 0.0

    async def key(self) -> str:
        if time.monotonic() >= self._expires:
            try:
                self._key, self._expires = await self._printed(), time.monotonic() + _KEPT_SECONDS
            except (OSError, ValueError) as error:
                cause = f"no key came in {_PATIENCE_SECONDS} s" if isinstance(error, TimeoutError) else error
                raise UsageError(f"{self._config}: api_key_command failed: {cause}.") from None
        return self._key

    async def _printed(self) -> str:
        """It starts in the config's folder, so that the working directory never decides what runs."""
        process = await asyncio.create_subprocess_exec(
            *self._argv, cwd=self._config.parent, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL
        )
        try:
            output, _ = await asyncio.wait_for(process.communicate(), _PATIENCE_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                process.kill()
        if process.returncode or not output.strip():
            problem = f"exited with {process.returncode}" if process.returncode else "printed nothing"
            raise ValueError(f"{self._argv[0]} {problem}. Run it yourself")
        return output.decode(errors="replace").strip().splitlines()[0]
