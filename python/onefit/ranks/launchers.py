"""Scripts started by torchrun, mpirun or srun. Rank 0 runs the script, and the others lend it their devices."""

import functools
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn, TextIO

from onefit import _core
from onefit.console import log
from onefit.errors import OnefitError, blame
from onefit.options import unsupported
from onefit.ranks.worker import Environment, Worker

# The variables that hold the rank, the number of ranks, the rank within the machine, and the number there.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)


def _send(line: TextIO, **message: Any) -> None:
    print(json.dumps(message), file=line, flush=True)


@dataclass
class Launch:
    rank: int
    size: int
    local_rank: int
    on_one_machine: bool
    lines: list[TextIO] = field(default_factory=list)  # To the other ranks, in order.
    devices: list[str] = field(default_factory=list)  # That each rank named for the script's first engine.
    engines: int = 0

    @functools.cached_property
    def host(self) -> str:
        if self.on_one_machine:
            return "127.0.0.1"
        if given := os.environ.get("MASTER_ADDR"):
            return given
        if nodes := os.environ.get("SLURM_STEP_NODELIST"):
            with blame("Cannot list the job's machines; set MASTER_ADDR", OSError, subprocess.CalledProcessError):
                return subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True).split()[0]
        raise OnefitError(f"This is rank {self.rank} of {self.size}. Set MASTER_ADDR to the machine of rank 0.")

    @property
    def port(self) -> int:
        """torchrun itself listens on MASTER_PORT."""
        with blame("MASTER_PORT must be a number", ValueError):
            return int(os.environ.get("MASTER_PORT", 29500)) + 1

    def place(self, options: _core.EngineOptions) -> None:
        device = self._own_device(options.device)
        if self.rank > 0:
            self._lend(device, options.ddp_timeout)
        if not self.devices:
            self._gather(device, options.ddp_timeout)
        if device != self.devices[0]:
            log.warning("The launcher's ranks have %s, so rank 0 uses %s alone.", ", ".join(self.devices), device)
            return
        options.device = ",".join(self.devices)
        options.driver_host = self.host
        options.start_workers = self._start

    def _own_device(self, named: str) -> str:
        names = named.replace(" ", "").split(",")
        if len(names) not in (1, self.size):
            raise unsupported("device", named, f"The launcher started {self.size} ranks. Name as many, or none.")
        name = names[self.rank % len(names)]
        if name not in ("", "cuda", "cpu"):
            return name
        gpus = 0 if name == "cpu" else len(_core.list_devices()) - 1
        return f"cuda:{self.local_rank % max(gpus, 1)}" if gpus or name == "cuda" else f"cpu:{self.local_rank}"

    def _gather(self, device: str, timeout: float) -> None:
        others: dict[int, tuple[TextIO, str]] = {}
        with blame(f"Rank 0 cannot listen on {self.host}:{self.port}; set another MASTER_PORT", OSError):
            door = socket.create_server((self.host, self.port), backlog=self.size)
        with door:
            door.settimeout(timeout)
            while missing := set(range(1, self.size)) - others.keys():
                late = f"Rank {min(missing)} has not joined within ddp_timeout ({timeout:g} s)"
                with blame(late, TimeoutError), door.accept()[0] as connection:
                    connection.settimeout(timeout)
                    line = connection.makefile("rw")
                    with suppress(ValueError, KeyError, TypeError):  # Not one of ours.
                        greeting = json.loads(line.readline(1000))
                        if greeting["rank"] in missing:
                            others[greeting["rank"]] = line, greeting["device"]
        self.lines = [others[rank][0] for rank in range(1, self.size)]
        self.devices = [device, *(others[rank][1] for rank in range(1, self.size))]

    def _start(self, environments: Sequence[Environment]) -> Callable[[], None]:
        self.engines += 1
        engine = self.engines
        for rank, line in enumerate(self.lines, 1):
            with blame(f"Rank {rank} has gone", OSError):
                _send(line, engine=engine, environment=environments[rank])
        own = Worker(environments[0])

        def stop() -> None:
            own.stop()
            for line in self.lines:
                with suppress(OSError, ValueError):
                    _send(line, engine=engine, environment=None)

        return stop

    def _connect(self, timeout: float) -> socket.socket:
        deadline = time.monotonic() + timeout
        with blame(f"Rank {self.rank} cannot reach rank 0 at {self.host}:{self.port}", OSError):
            while time.monotonic() < deadline:
                with suppress(ConnectionRefusedError):
                    return socket.create_connection((self.host, self.port))
                time.sleep(0.1)
            raise TimeoutError(f"it has not listened within ddp_timeout ({timeout:g} s)")

    def _lend(self, device: str, timeout: float) -> NoReturn:
        """Starts and stops workers as rank 0 says, and ends with it."""
        workers: dict[int, Worker] = {}
        with self._connect(timeout) as connection, connection.makefile("rw") as line:
            _send(line, rank=self.rank, device=device)
            try:
                for order in map(json.loads, line):
                    if order["environment"] is None:
                        workers.pop(order["engine"]).stop()
                    else:
                        ours = {name: text for name, text in order["environment"].items() if name.startswith("ONEFIT_")}
                        workers[order["engine"]] = Worker(ours)
            finally:
                for worker in workers.values():
                    worker.stop()
        sys.exit(0)


@functools.cache
def find_launch() -> Launch | None:
    for rank, size, local_rank, local_size in _LAUNCHERS:
        if rank in os.environ and size in os.environ:
            with blame(f"{rank}, {size} and {local_rank} must be numbers", ValueError):
                place = int(os.environ[rank]), int(os.environ[size]), int(os.environ.get(local_rank, 0))
            return Launch(*place, os.environ.get(local_size) == os.environ[size]) if place[1] > 1 else None
    return None
