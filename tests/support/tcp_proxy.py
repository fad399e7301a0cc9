"""A TCP proxy on loopback that can go silent: it keeps both sockets open and acknowledges, but passes nothing on."""

import contextlib
import socket
import threading


class TcpProxy(contextlib.ExitStack):
    def __init__(self, upstream_port):
        super().__init__()
        self._upstream_port, self._links = upstream_port, []
        self.silences_new_connections = False
        self.silence_after = None  # bytes: the next connection that sends them gets no response, and stays silent
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._keep(self._listener)
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def silence_open_connections(self):
        for is_silent in list(self._links):
            is_silent.set()

    def _keep(self, end):
        self.enter_context(end)
        self.callback(_shut_down, end)

    def _accept(self):
        while True:
            try:
                client = self._listener.accept()[0]
            except OSError:
                return
            try:
                server = socket.create_connection(("127.0.0.1", self._upstream_port))
            except OSError:
                client.close()
                continue
            self._links.append(is_silent := threading.Event())
            if self.silences_new_connections:
                is_silent.set()
            for source, sink in ((client, server), (server, client)):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._keep(source)
                threading.Thread(target=self._pump, args=(source, sink, is_silent), daemon=True).start()

    def _pump(self, source, sink, is_silent):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if is_silent.is_set():
                    continue
                if (trigger := self.silence_after) and trigger in data:
                    self.silence_after = None
                    is_silent.set()
                sink.sendall(data)
        if not is_silent.is_set():
            _shut_down(sink)


def _shut_down(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
