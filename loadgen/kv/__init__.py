"""The KV-cache benchmark. Only `cli`, `manifest`, `pages` and `report` import without PyTorch."""
