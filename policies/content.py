"""Which content may be kept and sent again."""

_WARMABLE_LABELS = {"public", "internal"}


def is_protected(label: str) -> bool:
    """A label that we do not know, an empty one included, fails closed."""
    return label.strip().lower() not in _WARMABLE_LABELS
