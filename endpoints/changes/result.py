"""What is stored about a deploy's effect."""

from datetime import datetime

from pydantic import BaseModel, TypeAdapter

from gpulse.protocol.changes import Figures, Verdict


class Assessment(BaseModel):
    verdict: Verdict = Verdict.UNDECIDED
    reason: str
    figures: Figures = Figures()
    way_back: list[str] = []
    is_serving: bool = True


class Regression(BaseModel):
    """A deploy that is `worse` and still in force. Its endpoint's row holds it, so that the rule needs no query."""

    deploy_id: int
    change_id: int
    began_at: datetime
    changes: list[str]
    assessment: Assessment
    is_expired: bool = False  # it has lasted so long that it counts as accepted


REGRESSIONS = TypeAdapter(list[Regression])
