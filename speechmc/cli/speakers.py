"""`speechmc speakers`."""

from argparse import Namespace

from speechmc.cli.terminal import print_table
from speechmc.config.compose import compose_settings
from speechmc.library import Library


def run_command(arguments: Namespace) -> int:
    """Remove the speakers in `arguments.remove`, list the remaining ones, and return the exit status."""
    compose_settings(arguments.overrides)  # only validates the overrides
    library = Library.load(arguments.library)
    if arguments.remove:
        with Library.editing(arguments.library) as library:
            for name in arguments.remove:
                library.remove(name)
    print_table(("speaker", "seconds"), ((name, library[name].seconds) for name in library.names))
    return 0
