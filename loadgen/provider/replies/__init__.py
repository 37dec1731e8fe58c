"""Answers in each API's shape, a file an API."""
