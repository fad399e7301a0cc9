"""Where in the fleet a launch fits now, and how many times."""
