"""Signals that reach one rank, or all."""

import signal
import threading

from mxrec.distributed.stopping import stop_requested
from tests.distributed.cases import place


def send(number):
    signal.pthread_kill(threading.main_thread().ident, number)


def sigterm_on_one_rank_stops_all_at_the_same_call():
    rank, _ = place()
    answers = []
    for step in range(6):
        answers.append(stop_requested())
        if (rank, step) == (1, 3):
            send(signal.SIGTERM)
    assert answers == [False] * 4 + [True] * 2
