"""Puts a fake that refuses in place of every way out of this process: names, connections, datagrams and children."""

import errno
import socket
import subprocess

_LOOKUPS = ("getaddrinfo", "gethostbyname", "gethostbyname_ex", "gethostbyaddr", "getnameinfo")


def refuse_network(monkeypatch):
    """Returns the list of what was asked for. PostgreSQL's driver has sockets of its own, and is not touched."""
    asked = []

    def no_such_name(host, *_, **__):
        asked.append(host)
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    def refuse(_, *arguments, **__):
        asked.append(arguments[-1:])
        raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")

    for name in _LOOKUPS:
        monkeypatch.setattr(socket, name, no_such_name)
    for name in ("connect", "connect_ex", "sendto", "sendmsg"):
        monkeypatch.setattr(socket.socket, name, refuse)
    monkeypatch.setattr(subprocess.Popen, "_execute_child", refuse)
    return asked
