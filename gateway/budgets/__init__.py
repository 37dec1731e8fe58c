"""Where budgets are kept: in this process, or in a Redis that several gateways share."""
