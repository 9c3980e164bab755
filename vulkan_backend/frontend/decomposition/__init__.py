"""What `decompose.py` works with: our own rules, and a way to apply them to a large program."""
