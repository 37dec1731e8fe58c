"""Three gateways under load for ten minutes, while the parts around them fail."""
