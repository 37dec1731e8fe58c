"""The I/O around the decisions in `policies`."""
