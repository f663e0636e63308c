"""Start the job once, and watch it until it ends or must be ended."""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from trainwright.agent import ADDRESS_VARIABLE, CHILD_VARIABLE, CLOCK_SPEED
from trainwright.findings import Finding
from trainwright.launch.children import Children, environments, job_environment
from trainwright.launch.evidence import Node, Rank, Stack, numbers_of
from trainwright.launch.job import Job, Route, Supervision
from trainwright.launch.journal import Journal
from trainwright.launch.monitor import Monitor
from trainwright.launch.observe import Agents, LocalNode, ask_for_stack
from trainwright.launch.output import Log, Output
from trainwright.launch.reaper import signal_all
from trainwright.launch.run_dir import RunDir
from trainwright.launch.stacks import parse_fault
from trainwright.launch.watch import Watch

_SHM_SAMPLE_EVERY = 0.25
_LOOK_EVERY = 1.0
_BLIND_AFTER = 60.0
# A rank that is blocked in a collective cannot run its handler, so waiting longer gains nothing.
_GRACE_WHEN_HUNG = 2.0

_STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_FORWARDED = (signal.SIGUSR1, signal.SIGUSR2)
# Slurm's --signal reaches DataLoader workers too, and this is one that they outlive.
_TIME_IS_UP = signal.SIGURG
_EXIT_BARRIER = 300.0  # As torchrun's.
_OTHER_SIGNALS = (_TIME_IS_UP, signal.SIGCHLD, signal.SIGWINCH, signal.SIGTSTP)


class Attempt:
    def __init__(
        self,
        job: Job,
        supervision: Supervision,
        identity: Node,
        run_dir: RunDir,
        journal: Journal,
        monitor: Monitor | None,
        signals: int,
    ) -> None:
        self._job, self._supervision = job, supervision
        self._run_dir, self._journal, self._monitor = run_dir, journal, monitor
        self._name = identity.name
        self._address = f"trainwright-{identity.attempt}"
        self._selector = selectors.DefaultSelector()
        self._selector.register(signals, selectors.EVENT_READ, self._on_signals)
        self._output = journal.output = Output()
        self._children = Children(f"{ADDRESS_VARIABLE}={self._address}")
        self._agents = Agents(
            self._selector, self._address, self._on_trouble, journal.add, self._on_restart
        )
        self._node = LocalNode(identity, self._children, self._agents)
        self._watch = Watch(job, supervision, identity, run_dir, journal)
        self._now = self._agents.now = time.time()
        self._clock = 0.0  # Seconds for which the launcher has been able to run.
        self._woke_at = time.monotonic()
        self._looked_at, self._exits = -_LOOK_EVERY, 0
        self._ending: Node | None = None  # The node as it stood when the end was decided.
        self._kill_at = float("inf")
        self.restarts = 0  # Those that torchrun has made.
        self._previous: Node | None = None
        self._cut_short: Node | None = None  # The round that we ended, for torchrun to restart.
        self._is_told_to_stop = False
        self._saved: int | None = None  # Of the save that may outlast the grace.

    @property
    def has_succeeded(self) -> bool:
        was_ended = self._ending is not None and (self._ending.verdict or self._ending.stopped_by)
        return not was_ended and self.has_exited_cleanly

    @property
    def has_exited_cleanly(self) -> bool:
        return all(child.process.returncode == 0 for child in self._children.all)

    def run(self, restarts: int) -> list[Node]:
        """Return every node as it ended, this one first."""
        try:
            self._run_dir.write_node(self._snapshot())
            self._start(restarts)
            while self._is_anything_running() and (self._clock < self._kill_at or self._saves()):
                self._turn()
            self._turn(timeout=0)  # For the last reports.
        finally:
            self._children.close()
            self._drain_output()
        if self._ending is None:
            self._node.sample_limits(self._now)
            self._wait_for_peers()
        if self.has_succeeded and self._job.is_first_node:
            self._wait_at_exit()
        for child in self._children.all:
            self._run_dir.problem = self._run_dir.problem or child.log.problem
            child.log.close()
        self._agents.close()
        self._selector.close()
        ending = self._ending or self._end()
        if ending.stopped_by:
            ending = self._with_last_words(ending)
            self._run_dir.write_node(ending)
        self._watch.tell_of_restart(ending, self._clock, at_once=True)
        return self._watch.last_look(ending, self._clock)

    def _with_last_words(self, ending: Node) -> Node:
        """Add what the ranks said of the stop itself, which came after `ending` was taken."""
        said = {
            agent.pid: agent.finding
            for agent in self._agents.all.values()
            if agent.finding and agent.finding.cause == "terminated-externally"
        }
        ranks = (rank._replace(finding=rank.finding or said.get(rank.pid)) for rank in ending.ranks)
        return ending._replace(ranks=tuple(ranks))

    def _start(self, restarts: int) -> None:
        shared = job_environment(self._job, self._supervision, self._address)
        errors = self._run_dir.private_folder("errors")
        try:
            for index, (rank, env) in enumerate(
                environments(self._job, shared, restarts, errors).items()
            ):
                name = f"output-{self._name}.log" if rank is None else f"rank{rank}.log"
                if not restarts:
                    self._run_dir.set_aside(name)
                log = Log(self._run_dir.path / name)
                if self._job.max_restarts:
                    log.mark(f"attempt {restarts + 1} begins")
                outputs = self._connect(rank, log, restarts)
                numbered = {**env, CHILD_VARIABLE: str(index)}
                self._children.start(rank, self._job.command, numbered, log, outputs)
        finally:
            self._output.start()

    def _connect(self, rank: int | None, log: Log, restarts: int) -> tuple[int, int]:
        supervision = self._supervision
        routes = [supervision.routes.get((rank or 0, stream), Route()) for stream in (1, 2)]
        consoles = [2 if supervision.stdout_to_stderr else 1, 2]

        def connect(route: Route, console: int) -> int:
            file = Path(route.file.replace("{attempt}", str(restarts))) if route.file else None
            is_shown = route.console and not supervision.quiet
            shown_on = console if is_shown else None
            return self._output.connect(log, shown_on, route.prefix, file, restarts > 0)

        stdout = connect(routes[0], consoles[0])
        with contextlib.suppress(OSError):
            # Two streams to one place keep their order only if they share a pipe.
            if routes[0] == routes[1] and os.path.sameopenfile(*consoles):
                return stdout, stdout
        return stdout, connect(routes[1], consoles[1])

    def _drain_output(self) -> None:
        """A console that nobody reads may hold the launcher, but not once it is told to stop."""
        while not self._output.close(seconds=2) and not (self._ending and self._ending.stopped_by):
            self._turn(timeout=0)

    def _is_anything_running(self) -> bool:
        # A shell that wraps a rank dies of a signal at once, and the rank deserves its grace.
        agents = self._agents.all.values() if self._ending else ()
        return bool(self._children.running) or any(agent.connection for agent in agents)

    def _turn(self, timeout: float | None = None) -> None:
        timeout = self._longest_sleep() if timeout is None else timeout
        ready = self._selector.select(timeout / CLOCK_SPEED)
        self._now = self._agents.now = time.time()
        before, self._woke_at = self._woke_at, time.monotonic()
        # Capped, so that a job that was suspended is not taken to have stalled.
        self._clock += min((self._woke_at - before) * CLOCK_SPEED, 2 * _LOOK_EVERY)
        for key, _ in ready:
            self._guarded(lambda: key.data(key.fileobj))  # noqa: B023
        is_due = self._clock - self._looked_at >= _LOOK_EVERY
        self._children.poll(self._now, thorough=is_due or not ready or bool(self._ending))
        for child in self._children.all:
            if child.exited_at is not None:
                self._agents.ended(child.process.pid, child.process.returncode)
        self._guarded(self._agents.poll)
        self._node.machine.sample_shm(self._now)
        # An exit is looked at at once: another launcher may restart its ranks within the second.
        exits = sum(agent.exited_at is not None for agent in self._agents.all.values())
        if self._ending is None and (is_due or exits != self._exits):
            self._looked_at, self._exits = self._clock, exits
            self._guarded(self._look)
        self._stop_if_blind()

    def _longest_sleep(self) -> float:
        """Until the next look, if all is well and /dev/shm is too empty to fill unseen."""
        has_ended = any(agent.failed_at for agent in self._agents.all.values())
        if (
            self._ending
            or has_ended
            or not self._children.running
            or not self._node.machine.is_roomy
        ):
            return _SHM_SAMPLE_EVERY
        return max(self._looked_at + _LOOK_EVERY - self._clock, 0)

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            summary = f"the launcher's watching failed, and the job goes on: {error!r}"
            self._journal.add(Finding("not-checked", summary, "note"))

    def _look(self) -> None:
        self._node.sample(self._now, self._clock)
        node = self._snapshot()
        self._run_dir.write_node(node)
        self._journal.own_ranks = numbers_of(node.ranks)
        unwell = self._monitor and self._monitor.look(node, self._node.watched())
        if unwell and self._children.running:
            self._watch.verdict = unwell
            self._end()
            self._stop(signal.SIGTERM)
        elif self._children.running and not self._cut_short and self._watch.look(node, self._clock):
            if self._watch.wants_restart:
                self._cut_short = self._as_ended()
                signal_all(
                    {rank.pid for rank in node.ranks if rank.rank is not None}, signal.SIGKILL
                )
                return
            is_hung = self._watch.verdict or self._watch.suspicion
            ending = self._end()
            self._guarded(lambda: self._locate_stopped_rank(ending))
            if self._watch.was_peer_stopped:  # Our ranks save with its own, and need as long.
                is_hung, self._saved = None, 0
            self._stop(signal.SIGTERM, _GRACE_WHEN_HUNG if is_hung else float("inf"))

    def _locate_stopped_rank(self, ending: Node) -> None:
        from trainwright.launch.judge.hang_findings import with_stopping_place

        stopped = next((rank for rank in ending.ranks if rank.is_stopped), None)
        if ending.verdict and stopped and (stack := self._wake_for_its_stack(stopped)):
            verdict = with_stopping_place(ending.verdict, stopped, stack)
            self._ending = ending._replace(verdict=verdict)

    def _wake_for_its_stack(self, stopped: Rank) -> Stack:
        """A stopped rank tells its line only if it is woken, which is harmless at the end."""
        agent = self._agents.all[stopped.pid]
        agent.fault = ""
        ask_for_stack(agent.pid)
        signal_all({agent.pid}, signal.SIGCONT)
        until = self._clock + _GRACE_WHEN_HUNG
        while self._clock < until and not parse_fault(agent.fault):
            self._turn()
        self._turn()  # For the outer frames.
        return parse_fault(agent.fault)

    def _stop_if_blind(self) -> None:
        """Even if the watching has broken down, a job in which a rank failed must not hang."""
        failed = [
            child.exited_at or 0.0 for child in self._children.all if child.process.returncode
        ]
        if failed and self._ending is None and self._now - min(failed) > _BLIND_AFTER:
            self._end()
            self._stop(signal.SIGTERM)

    def _saves(self) -> bool:
        """Whether a save has advanced during the grace that just ended, which earns it another."""
        measure = self._supervision.saved_so_far
        if measure is None or self._saved is None or (saved := measure()) == self._saved:
            return False
        self._saved, self._kill_at = saved, self._clock + self._supervision.grace
        return True

    def _wait_for_peers(self) -> None:
        """Our ranks are gone, but the one to blame may be on another node."""
        while self._ending is None and self._watch.awaits_peers(self._snapshot(), self._clock):
            self._turn()

    def _wait_at_exit(self) -> None:
        """An operator may remove the other nodes as soon as the first has ended."""
        ending, until = self._ending or self._end(), self._clock + _EXIT_BARRIER
        while self._clock < until and not self._is_told_to_stop:
            if not self._watch.is_any_peer_running(ending, self._clock):
                return
            self._turn()

    def _snapshot(self) -> Node:
        if self._cut_short:  # What our own signal has done to the ranks is no evidence.
            return self._cut_short._replace(has_ended=False, updated_at=self._now)
        node = self._node.snapshot(self._now)
        return node._replace(restarts=self.restarts, previous=self._previous)

    def _as_ended(self, stopped_by: int | None = None) -> Node:
        watch, node = self._watch, self._snapshot()
        return node._replace(
            has_ended=True,
            stopped_by=stopped_by,
            verdict=watch.verdict,
            suspicion=watch.suspicion,
            stall=watch.stall,
        )

    def _on_restart(self) -> None:
        """Another launcher has started a rank again, and the last round is about to go."""
        if self._job.layout is None and self._ending is None:
            ended = self._as_ended()
            ranks = tuple(rank for rank in ended.ranks if rank.has_exited or self._cut_short)
            self._previous, self._cut_short = ended._replace(ranks=ranks, previous=None), None
            self.restarts += 1
            self._watch.restarted(self._previous, self._clock)
            self._children.all[0].log.mark(f"attempt {self.restarts + 1} begins")

    def _end(self, stopped_by: int | None = None) -> Node:
        """What happens to the ranks from here on is the launcher's doing, and no evidence."""
        self._ending = self._as_ended(stopped_by)
        self._run_dir.write_node(self._ending)
        return self._ending

    def _stop(self, number: int, most_grace: float = float("inf")) -> None:
        self._kill_at = min(self._kill_at, self._clock + min(self._supervision.grace, most_grace))
        for index, child in enumerate(self._children.all):
            pids = [agent.pid for agent in self._node.rank_agents(index)]
            if pids == [child.process.pid] and number != signal.SIGINT:
                # Not its DataLoader workers, whose death would break off a last checkpoint.
                child.process.send_signal(number)
            else:
                self._children.signal_group(child, number)

    def _forward(self, number: int) -> None:
        """To the child if it has a handler; past a shell or a launcher that would die of it."""
        for index, child in enumerate(self._children.all):
            pids = {agent.pid for agent in self._node.rank_agents(index) if agent.connection}
            if child.catches(number) or not pids:
                child.process.send_signal(number)
            else:
                signal_all(pids, number)

    def _on_signals(self, pipe: int) -> None:
        for number in os.read(pipe, 256):
            number = signal.SIGTERM if number == _TIME_IS_UP else number
            self._is_told_to_stop |= number in _STOPPING
            if number in _FORWARDED:
                self._forward(number)
            elif number in _STOPPING and self._ending is None:
                self._end(stopped_by=number)
                self._stop(number)
                self._saved = 0
            elif number == signal.SIGINT:
                self._saved, self._kill_at = None, self._clock  # Ctrl-C again.
            elif number == signal.SIGWINCH:
                self._output.resize()
            elif number == signal.SIGTSTP:
                self._children.signal_everything(signal.SIGSTOP)
                os.kill(os.getpid(), signal.SIGSTOP)
                self._children.signal_everything(signal.SIGCONT)

    def _on_trouble(self) -> None:
        self._node.sample_limits(self._now)


@contextlib.contextmanager
def signal_pipe() -> Iterator[int]:
    """A descriptor that yields one byte, its number, for each signal."""
    with contextlib.ExitStack() as undo:
        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        undo.callback(os.close, reader)
        undo.callback(os.close, writer)
        if threading.current_thread() is threading.main_thread():
            undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
            for number in (*_STOPPING, *_FORWARDED, *_OTHER_SIGNALS):
                is_under_nohup = signal.getsignal(number) == signal.SIG_IGN
                if not (number == signal.SIGHUP and is_under_nohup):
                    before = signal.signal(number, lambda *_: None)
                    undo.callback(signal.signal, number, before or signal.SIG_DFL)
        yield reader
