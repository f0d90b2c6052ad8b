"""Lets a forked command start Python processes that skip their imports too.

A spare is forked before the command has run, so it has none of its state. It is a real child all the same: signals,
sessions, exit statuses and inherited descriptors work as after ``exec``.
"""

import fcntl
import inspect
import os
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from multiprocessing.reduction import recvfds, sendfds

_execute_child = subprocess.Popen._execute_child
_spares = []


def keep(count):
    """Have spares serve the next ``Popen`` calls that start Python. Later calls start fresh interpreters.

    Like ``fork``, it returns in each process: None here, and ``(arguments, cwd, variables)`` in a spare that is used.
    """
    for _ in range(count):
        ours, theirs = socket.socketpair()
        if not (pid := os.fork()):
            for channel in (ours, *(channel for _, channel in _spares)):
                channel.close()
            _spares.clear()
            return _await_command(theirs)
        theirs.close()
        _spares.append((pid, ours))
    subprocess.Popen._execute_child = _hand_over
    return None


def _hand_over(process, *arguments):
    call = inspect.signature(_execute_child).bind(process, *arguments).arguments
    words = [] if call["shell"] else [os.fspath(word) for word in call["args"]]
    if words[1:2] == ["-u"]:
        del words[1]
    if not _spares or words[:1] != [sys.executable] or (words[1].startswith("-") and words[1] != "-m"):
        return _execute_child(process, *arguments)

    streams = enumerate(call[name] for name in ("p2cread", "c2pwrite", "errwrite"))
    files = {number: number if fd == -1 else fd for number, fd in streams} | {fd: fd for fd in call["pass_fds"]}
    command = words[1:], call["cwd"] or os.getcwd(), dict(os.environ if call["env"] is None else call["env"])
    process.pid, channel = _spares.pop()
    process._child_created = True
    with channel, Connection(os.dup(channel.fileno())) as messages:
        messages.send((command, list(files), call["start_new_session"]))
        sendfds(channel, list(files.values()))
        channel.recv(1)  # It closes its end once it is in its session.
    process._close_pipe_fds(*(call[pipe + end] for pipe in ("p2c", "c2p", "err") for end in ("read", "write")))


def _await_command(channel):
    with channel, Connection(os.dup(channel.fileno())) as messages:
        try:
            command, numbers, new_session = messages.recv()
        except EOFError:
            os._exit(0)
        files = []
        for fd in recvfds(channel, len(numbers)):  # They may have arrived under each other's numbers.
            files.append(fcntl.fcntl(fd, fcntl.F_DUPFD, max(numbers) + 1))
            os.close(fd)
        if new_session:
            os.setsid()
    for fd, number in zip(files, numbers, strict=True):
        os.dup2(fd, number)
        os.close(fd)
    return command
