"""Evidence: traces, replay, simulation and reports."""
