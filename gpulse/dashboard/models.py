from django.db import models


class FormSubmission(models.Model):
    """A form that has been carried out, or is being carried out. See `gpulse.dashboard.submissions.deduplication`."""

    fingerprint = models.CharField(max_length=64, primary_key=True)
    received_at = models.DateTimeField(db_index=True)
    is_finished = models.BooleanField(default=False)
    # Encrypted with a key that is derived from the request and not stored, so only a repeat of the request can read it.
    sealed_response = models.TextField(default="")
