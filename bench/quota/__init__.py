"""Do several gateways keep to a provider's limit, use it all, and share it fairly?"""
