from cli.conftest import program  # noqa: F401
