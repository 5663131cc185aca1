"""One Java process with the simulator in it. The simulator's state is global, so a process plays one episode at a time.

The package's own `ScienceWorldEnv` takes no JVM options, waits without a deadline, and lists the valid actions at each
step, which costs ten times as much as the step. So only its jar is used.
"""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Timer
from typing import Any, NamedTuple

from py4j.java_gateway import GatewayConnection, GatewayParameters, JavaGateway, find_jar_path
from py4j.protocol import Py4JError, Py4JJavaError
from scienceworld.constants import JAR_PATH

from unstuck.envs.workers import Child, cores
from unstuck.errors import CrashError, InputError

HEAP = ("-Xmx512m", "-Xms128m", "-Xmn64m", "-XX:+UseSerialGC", "-XX:+ExitOnOutOfMemoryError")
# The simulator keeps objects in hash sets under their identity hash, which differs from load to load. The sets' order
# decides listings, heat flow and who gets which random number. With one hash for all, it follows from the episode.
SAME_HASH = ("-XX:+UnlockExperimentalVMOptions", "-XX:hashCode=2")
DEADLINE = 120.0
"""Seconds for any one call. The slowest makes a gold path, by playing a whole episode."""
_BYTES_EACH = 600_000_000  # with the heap at its cap
_EACH_CORE = 4  # most of them wait for the model


class World(NamedTuple):
    kind: str
    variation: int
    simplifications: str


class Answer(NamedTuple):
    text: str
    score: int
    """From 0 to 100, or -100 once the task has failed."""
    completed: bool


def java_command() -> list[str]:
    """Refuses a Java that is missing, or that cannot start with these options."""
    home = os.environ.get("JAVA_HOME")
    java = (home and shutil.which("java", path=Path(home, "bin"))) or shutil.which("java")
    remedy = "install OpenJDK (apt install default-jre-headless, or brew install openjdk), or set JAVA_HOME"
    if not java:
        raise InputError(f"scienceworld needs Java, and there is none on the PATH; {remedy}")
    # A killed JVM would leave its performance counters behind in a file.
    command = [str(Path(java).absolute()), *HEAP, *SAME_HASH, "-XX:-UsePerfData"]
    trial = subprocess.run([*command, "-version"], capture_output=True, text=True, errors="replace", timeout=DEADLINE)
    if trial.returncode:
        said = " ".join((trial.stderr + trial.stdout).split())[:200]
        raise InputError(f"scienceworld needs Java, and {java} does not start ({said}); {remedy}")
    return command


def capacity() -> int:
    """How many fit in half of the memory. The ranks of a training run on one machine share it."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # no container, or one without a limit
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(memory // 2 // _BYTES_EACH, _EACH_CORE * cores()) // ranks)


class Simulator(Child):
    """A call raises `TimeoutError` past the deadline, and `CrashError` if the simulator fails. Both stop it."""

    def __init__(self, java: list[str]) -> None:
        jars = os.pathsep.join((find_jar_path(), JAR_PATH))
        super().__init__(
            # It ends when its input closes, so also if we are killed. Without the token, any local user could run code.
            [*java, "-cp", jars, "py4j.GatewayServer", "--die-on-broken-pipe", "--enable-auth", "0"],
            text=True,
            start_new_session=True,  # the parent decides what an interrupt ends
        )
        self._connection: Any = None
        # The simulator, which is made below, reads and may rewrite this table in its working directory.
        shutil.copyfile(Path(JAR_PATH).with_name("object_type_ids.tsv"), Path(self._folder.name, "object_type_ids.tsv"))
        with self._guard():
            self._connect()
            self._java.java.lang.System.setOut(self._java.java.io.PrintStream(os.devnull))  # it prints at every step
            self._join = self._java.java.lang.String.join
            self._server = self._java.scienceworld.runtime.pythonapi.PythonInterface()
        self._episode: Any = None

    def load(self, world: World) -> str:
        """Returns the goal."""
        with self._guard():
            self._load(world, gold=False)
            return str(self._server.getTaskDescription())

    def gold_path(self, world: World) -> tuple[str, ...]:
        """Ends the episode in play."""
        with self._guard():
            self._load(world, gold=True)
            return tuple(self._texts(self._server.getGoldActionSequence()))

    def step(self, action: str) -> Answer:
        with self._guard():
            text = self._server.step(action)
            if self._episode.isInErrorState():  # it would pass its own exception off as a failed task
                raise CrashError(f"the simulator raised {self._episode.getErrorStateMessage()}")
            return Answer(text, round(100 * self._server.getScore()), self._server.getCompleted())

    def inventory(self) -> str:
        with self._guard():
            return str(self._server.freeActionInventory())

    def forms(self) -> list[str]:
        """The commands, with OBJ for each object."""
        with self._guard():
            return self._texts(self._server.getPossibleActions())

    def actions(self) -> list[str]:
        with self._guard():
            return self._texts(self._server.getValidActionObjectCombinations())

    def stop(self) -> None:
        super().stop()
        if self._connection is not None:
            self._connection.close()

    def _connect(self) -> None:
        assert self._process.stdout is not None
        timer = Timer(DEADLINE, self._process.kill)
        timer.daemon = True
        timer.start()
        try:
            lines = map(str.strip, self._process.stdout)
            port, token = next(filter(str.isdigit, lines), ""), next(lines, "")  # Java's warnings may come first
        finally:
            timer.cancel()
        if not token:
            raise CrashError("Java ended before the simulator had started")
        # py4j would free Java's objects from whichever thread collects garbage, and would log and repeat a failed call.
        # Here all calls go straight down one connection, and objects are freed by hand.
        options = GatewayParameters(
            port=int(port), auth_token=token, read_timeout=DEADLINE, enable_memory_management=False
        )
        gateway, self._connection = JavaGateway(gateway_parameters=options), GatewayConnection(options)
        self._connection.start()
        self._client, self._java = gateway._gateway_client, gateway.jvm
        self._client.send_command = self._connection.send_command

    def _load(self, world: World, gold: bool) -> None:
        if error := self._server.load(*world, gold):
            raise CrashError(error)
        old, option = self._episode, self._server.agentInterface()
        self._episode = option.get()
        self._free(option)
        if old is not None:
            self._free(old)

    def _texts(self, java_list: Any) -> list[str]:
        """In one call, where iterating would take one for each."""
        joined: str = self._join("\n", java_list)
        self._free(java_list)
        return joined.splitlines()

    def _free(self, java_object: Any) -> None:
        self._client.garbage_collect_object(java_object._target_id)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # also an interrupt: the answer would reach the next caller
            cause = "died"
            if isinstance(error, Py4JJavaError):
                with suppress(Py4JError):
                    cause = f"raised {error.java_exception.toString()}"
            self.stop()
            if not isinstance(error, Py4JError | OSError):
                raise
            if isinstance(getattr(error, "cause", None), TimeoutError):
                raise TimeoutError(f"the simulator gave no answer in {DEADLINE:g} s") from None
            raise CrashError(f"the simulator {cause}") from None
