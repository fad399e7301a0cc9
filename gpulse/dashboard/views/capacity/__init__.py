"""The Capacity pages: GPU allocation, Forecast, Placement, What if, Cost and Prices."""
