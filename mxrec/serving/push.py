"""The command `mxrec push`. Each server has a follower and a thread, so none holds up another."""

from __future__ import annotations

import argparse
import sys
import threading

from mxrec.config import checks
from mxrec.serving import clients
from mxrec.serving.follower import Follower
from mxrec.serving.polling import check_poll_secs, poll


def push(arguments: argparse.Namespace) -> int:
    """Runs until it is interrupted or, with `--once`, gives 0 if all servers are up to date."""
    secs = check_poll_secs("--poll-secs", arguments.poll_secs)
    urls = dict.fromkeys(arguments.urls)
    followers = [
        Follower(clients.connect(url), url, arguments.folder, arguments.dense) for url in urls
    ]
    stopped, served = threading.Event(), []

    def follow(follower: Follower) -> None:
        def tell(step: int) -> None:
            sys.stdout.write(f"{follower.label} serves step {step}\n")
            sys.stdout.flush()

        if not arguments.once:
            try:
                poll(follower.try_refresh, secs, stopped, tell)
            finally:  # If nobody reads the output, the command must not linger with a server short.
                stopped.set()
            return
        try:
            tell(follower.refresh())
            served.append(follower)
        except (ValueError, OSError) as error:
            sys.stderr.write(checks.printable(f"mxrec: {follower.label}: {error}") + "\n")

    threads = [threading.Thread(target=follow, args=[each], daemon=True) for each in followers]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        stopped.set()
    return int(len(served) < len(followers))
