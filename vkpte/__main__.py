"""The `vkpte` command."""

import sys


def main() -> None:
    try:
        from vkpte.cli import run_app
    except ImportError as error:
        if error.name != "serialization":
            raise
        sys.exit(f"error: {error}")
    run_app()


if __name__ == "__main__":
    main()
