"""How a library call says that it changed an input. The commands print these as notes."""


class InputNote(UserWarning):
    """An input was used, but not whole or not as it came, such as a text that was cut."""
