"""The pages of supply, placement and cost."""
