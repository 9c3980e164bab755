"""Sizes and offsets that are whole multiples of a step."""


def round_up(value: int, step: int) -> int:
    return value + -value % step
