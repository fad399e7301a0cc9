"""`gpulse doctor` for a server. Django is set up before any module here but `examination` is imported."""
