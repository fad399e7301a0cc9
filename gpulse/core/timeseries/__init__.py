"""Time series of whole numbers. Fresh points are plain rows; older ones are packed into blocks and rolled up."""
