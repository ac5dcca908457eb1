"""`Fit`, its kinds of posterior, their quantities and their export."""
