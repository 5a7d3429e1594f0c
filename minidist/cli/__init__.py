"""The `minidist` command: flags and files."""
