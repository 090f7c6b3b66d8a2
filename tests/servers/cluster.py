"""A cluster on loopback. Its two parameter servers, and its second worker, are processes.

The chief's and the first worker's servers are in the test's own process. The others are forked from
a process that has imported TensorFlow, so that starting one again costs little.
"""

import contextlib
import functools
import json
import multiprocessing
import os
import secrets
import socket
import threading
import time
from unittest import mock

import tensorflow.compat.v1 as tf

import mxrec
import mxrec._api

if hasattr(tf, "estimator"):
    import mxrec.estimator

CHIEF, WORKER, FAR_WORKER = ("chief", 0), ("worker", 0), ("worker", 1)
PATIENCE_SECS = 180

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload([__name__])


def short_recovery():
    """TensorFlow's workers look for their chief only every 30 seconds."""
    start = tf.train.SessionManager.__init__
    defaults = tuple(0.1 if value == 30 else value for value in start.__defaults__)
    return mock.patch.object(start, "__defaults__", defaults)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class View:
    """What a task needs to build its graph and its session."""

    def __init__(self, jobs, container="", scratch=None):
        self.jobs, self.container, self.scratch = jobs, container, scratch

    def serve(self, task):
        config = tf.ConfigProto(inter_op_parallelism_threads=2)
        return tf.distribute.Server(self.jobs, *task, config=config)

    @contextlib.contextmanager
    def graph(self, task=CHIEF, servers=2):
        """A default graph whose variables are on the servers."""
        setter = tf.train.replica_device_setter(servers, worker_device=self._device(task))
        with tf.Graph().as_default() as graph, graph.container(self.container), tf.device(setter):
            yield graph

    def session(self, task=CHIEF):
        return tf.Session(self._target(task), config=self._config(task))

    def monitored(self, task=CHIEF, **arguments):
        return tf.train.MonitoredTrainingSession(
            self._target(task),
            task == CHIEF,
            config=self._config(task),
            **{"save_summaries_steps": 0, "log_step_count_steps": 0, **arguments},
        )

    def as_task(self, task):
        """A scope with that task's TF_CONFIG."""
        config = {"cluster": self.jobs, "task": dict(zip(("type", "index"), task))}
        return mock.patch.dict(os.environ, TF_CONFIG=json.dumps(config))

    def _device(self, task):
        return "/job:{}/task:{}".format(*task)

    def _target(self, task):
        return f"grpc://{self.jobs[task[0]][task[1]]}"

    def _config(self, task):
        return tf.ConfigProto(device_filters=["/job:ps", self._device(task)])


def _run_task(view, task, pipe, program, arguments):
    def end_with_the_tests():
        with contextlib.suppress(EOFError, OSError):
            pipe.recv()
        os._exit(0)

    threading.Thread(target=end_with_the_tests, daemon=True).start()
    if task[0] == "ps":  # So that a relative path is a folder that the chief does not share.
        os.chdir(view.scratch)
    mxrec.init()
    server = view.serve(task)
    pipe.send("serving")
    if program is not None:
        with short_recovery():
            program(view, pipe.send, *arguments)
    server.join()


class Task:
    """A process that serves a task, and runs `program(view, report, *arguments)` if it has one."""

    def __init__(self, view, task, program=None, *arguments):
        self._pipe, theirs = _forks.Pipe()
        self._process = _forks.Process(
            target=_run_task, args=(view, task, theirs, program, arguments), daemon=True
        )
        self._process.start()
        theirs.close()
        assert self.next_report() == "serving"

    def next_report(self):
        assert self._pipe.poll(PATIENCE_SECS)
        return self._pipe.recv()

    def kill(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _free_addresses(count):
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind(("127.0.0.1", 0))
        return [f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes]


@functools.lru_cache(None)
def _servers_in_this_process():
    hosts = _free_addresses(3)
    view = View({"chief": hosts[:1], "ps": hosts[1:]})
    return view.jobs, [view.serve(task) for task in (CHIEF, ("ps", 0), ("ps", 1))]


def in_this_process():
    """A new container on a chief and two servers that cost no process, and cannot be restarted."""
    return View(_servers_in_this_process()[0], f"test{secrets.token_hex(8)}")


class Cluster:
    def __init__(self, scratch):
        hosts = _free_addresses(5)
        self.jobs = {"chief": hosts[:1], "worker": hosts[1:3], "ps": hosts[3:]}
        view = self._view = View(self.jobs, scratch=scratch)
        self._here = [view.serve(CHIEF), view.serve(WORKER)]
        self._servers = [Task(view, ("ps", number)) for number in range(2)]

    def restart_server(self, number):
        self._servers[number].kill()
        self._servers[number] = Task(self._view, ("ps", number))

    def close(self):
        for server in self._servers:
            server.kill()
