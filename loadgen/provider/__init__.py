"""A simulated provider. It shares no code with the gateway, so that it can catch the gateway's mistakes."""
