"""A single sign-on proxy and its identity provider, each on a loopback port of its own. It passes no websockets."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import httpx

_HOP_BY_HOP = ("connection", "content-length", "transfer-encoding", "upgrade")


class SsoProxy(contextlib.ExitStack):
    """While `is_signed_in` is false it drops each request's body, and redirects to the provider's sign-in page."""

    def __init__(self, upstream_url, user):
        super().__init__()
        self.upstream_url, self.user, self.is_signed_in = upstream_url, user, True
        # Cookies ignore the port, so another host name keeps these apart from those of a sign-in by password.
        self.url = f"http://localhost:{self._serve(self._forward)}"
        self.provider_url = f"http://localhost:{self._serve(self._sign_in)}"
        self.sign_in_url = self.provider_url

    def _serve(self, respond):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                status, headers, body = respond(self, self.rfile.read(int(self.headers.get("Content-Length", 0))))
                with contextlib.suppress(ConnectionError):
                    self.send_response(status)
                    for name, value in [*headers, ("Content-Length", len(body))]:
                        self.send_header(name, value)
                    self.end_headers()
                    self.wfile.write(body)

            do_POST = do_GET

            def log_message(self, *_):
                pass

        server = self.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.callback(server.shutdown)
        return server.server_port

    def _forward(self, request, body):
        if request.path.startswith(("/ask?", "/allow?")):
            return self._sign_in(request, body)
        if not self.is_signed_in:
            return 302, [("Location", f"{self.sign_in_url}/ask?{quote(request.path)}")], b""
        headers = {name: value for name, value in request.headers.items() if name.lower() not in _HOP_BY_HOP}
        headers |= {"X-User": self.user, "Accept-Encoding": "identity"}
        with httpx.HTTPTransport(verify=False) as transport:
            url = self.upstream_url + request.path
            response = transport.handle_request(httpx.Request(request.command, url, headers=headers, content=body))
            passed = [pair for pair in response.headers.multi_items() if pair[0] not in _HOP_BY_HOP]
            return response.status_code, passed, response.read()

    def _sign_in(self, request, body):
        path, _, wanted = request.path.partition("?")
        if path != "/allow":
            return 200, [("Content-Type", "text/html")], f'<a href="/allow?{wanted}">Continue</a>'.encode()
        self.is_signed_in = True
        return 302, [("Location", self.url + unquote(wanted))], b""
