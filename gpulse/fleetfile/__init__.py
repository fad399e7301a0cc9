"""Reading and applying fleet.yaml."""
