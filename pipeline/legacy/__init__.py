"""Opening what earlier format versions stored. Nothing else in Evenfeed knows their details."""
