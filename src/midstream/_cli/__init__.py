"""The `midstream` command. A command imports what it needs when it runs, so that `--help` is quick."""

from midstream._cli.commands import app


def main() -> None:
    app(prog_name="midstream")
