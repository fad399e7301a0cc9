"""Joins live GPU readings with the engines that hold the memory, as input for `gpulse.diagnosis`."""
