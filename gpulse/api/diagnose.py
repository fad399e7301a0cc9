"""The API route that diagnoses a log. Nothing of the log is stored."""

from typing import Annotated

from django.core.exceptions import RequestDataTooBig
from django.http import HttpRequest
from ninja import Query, Router
from ninja.errors import HttpError

from gpulse.common.errors import InputError
from gpulse.core.api.uploads import file_body
from gpulse.dashboard.log_upload import log_chunks
from gpulse.diagnosis.changes import ConfigFormat
from gpulse.diagnosis.logs.analysis import Diagnosis, diagnose
from gpulse.diagnosis.logs.decoding import LogError

router = Router(tags=["diagnose"])


@router.post("/diagnose", response=Diagnosis, openapi_extra=file_body("log"))
def diagnose_log(
    request: HttpRequest, config_format: Annotated[ConfigFormat | None, Query(alias="as")] = None
) -> Diagnosis:
    """Diagnose a log. Send it as the body, plain or gzipped; as a form's `file`; or as `log` in a JSON object."""
    try:
        return diagnose(log_chunks(request), config_format)
    except RequestDataTooBig as error:
        raise HttpError(413, str(error)) from None
    except LogError as error:
        raise InputError(str(error)) from None
