"""Runs a trace through the policies on a virtual clock, against a modelled provider."""
