"""What a request costs in warmgate, beside a bare proxy, smg and LiteLLM."""
