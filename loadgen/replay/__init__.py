"""Sends a trace over real sockets, through a fresh gateway for each policy."""
