"""Django's ASGI handler, set up for an application whose middleware and views are all synchronous."""

from django.core.handlers.asgi import ASGIHandler
from django.http import HttpRequest, HttpResponseBase

from gpulse.core.db.pool import in_thread


class RequestHandler(ASGIHandler):
    """Runs a request's middleware and view as one call in a thread, with a pooled database connection.

    By default Django changes threads for every middleware, which costs more than most requests do. It also cancels the
    middleware when the client disconnects, so a change could be made with no entry in the audit log.
    """

    def load_middleware(self, is_async: bool = False) -> None:
        super().load_middleware(is_async=False)

    async def get_response_async(self, request: HttpRequest) -> HttpResponseBase:
        return await in_thread(self.get_response)(request)
