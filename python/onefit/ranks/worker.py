"""A rank's worker process, on the machine that has its device."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

from onefit import _core

Environment = Mapping[str, str]


class Worker:
    def __init__(self, environment: Environment) -> None:
        program = Path(_core.__file__).parent / "lib" / "onefit_worker"
        self._process = subprocess.Popen([program], env={**os.environ, **environment}, stdin=subprocess.DEVNULL)

    def stop(self) -> None:
        """It ends by itself when rank 0 hangs up, but not if it is frozen."""
        self._process.kill()
        self._process.wait()
