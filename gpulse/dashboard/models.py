"""The dashboard's one table, which makes a form submission take effect only once."""

from django.db import models


class FormSubmission(models.Model):
    """A form submission that is in progress or finished. See `gpulse.dashboard.submissions.deduplication`."""

    fingerprint = models.CharField(max_length=64, primary_key=True)
    received_at = models.DateTimeField(db_index=True)
    is_finished = models.BooleanField(default=False)
    # Encrypted with a key that is derived from the request and not stored, so only a repeat of the request can read it.
    sealed_response = models.TextField(default="")
