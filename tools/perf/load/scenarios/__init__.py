"""Each scenario is a function from the options to its figures."""
