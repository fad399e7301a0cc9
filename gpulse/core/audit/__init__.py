"""The audit log, and the recording of the changes that go into it."""
