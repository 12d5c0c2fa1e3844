"""A finished file made ready to ship: another dtype, or its preprocessing inside."""
