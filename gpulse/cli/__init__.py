"""What each command does. Django is set up at run time, so its modules are imported inside the functions."""
