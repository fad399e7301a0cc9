"""gpulse, a dashboard for GPU fleets and LLM endpoints. The modules at this level configure the Django project."""
