"""Support for the server's processes: start-up, request limits, job scheduling, restore and `gpulse doctor`."""
