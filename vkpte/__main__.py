"""The `vkpte` command."""

import sys

from vkpte import process


def main() -> None:
    signals = process.Signals()
    process.prepare_streams()
    process.collect_garbage_seldom()
    with process.within_address_limit():
        try:
            from vkpte.cli import run_app
        except ImportError as error:
            if error.name != "serialization":
                raise
            sys.exit(f"error: {error}")
        try:
            with signals.unwinding():
                run_app()
        finally:
            process.drop_unwritten_output()


if __name__ == "__main__":
    main()
